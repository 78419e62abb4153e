"""Runs a chat template in Jinja's sandbox, set up as in transformers, with limits on its time and memory.

Jinja's sandbox keeps a template from files and Python's internals, but lets it loop and allocate without end. Here
every loop iteration, call, filter, test and operator reports to the render's `_Budget`.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import Template, ext, nodes, parser, sandbox, visitor
from jinja2.exceptions import SecurityError, TemplateSyntaxError

MAX_TEMPLATE_CHARACTERS = 200_000
MAX_SECONDS = 2.0  # of the thread's own CPU time, so that a busy machine fails no template
_SECONDS_PER_MESSAGE = 0.002  # some templates scan all messages for each message
_LARGEST_VALUE = 4_000_000  # characters, beyond `_INPUT_GROWTH` times the size of the variables
_INPUT_GROWTH = 16
_ALL_VALUES = 64  # times the largest value: the most that one render may build in all
_ITEM_SIZE = 8  # what an item of a list or dict counts for, beside its contents
# Python's searches from the end can compare every character with every other, and cannot be interrupted.
_BACKWARD_SEARCHES = ("rfind", "rindex", "rpartition", "rsplit")
_MOST_COMPARISONS = 10**9
_QUIET_SECONDS = 0.02  # a render that lasts longer starts to give way to other threads,
_PAUSE_EVERY = 0.0002  # and does so this often, where Python would make them wait 5 ms each time that they need the GIL


class LimitError(SecurityError):
    """A template has passed a limit on its time or memory."""


class _Budget:
    """What one render may still use."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._seconds = MAX_SECONDS + _SECONDS_PER_MESSAGE * len(variables.get("messages", ()))
        self._deadline = time.thread_time() + self._seconds
        self._next_pause = time.monotonic() + _QUIET_SECONDS
        self._containers: dict[int, tuple[Any, int]] = {}  # by id, which is safe since each is kept alive here
        self._built = 0
        self._largest = _LARGEST_VALUE + _INPUT_GROWTH * self.size(variables)

    def tick(self) -> None:
        """Check the time."""
        if time.monotonic() > self._next_pause:
            if time.thread_time() > self._deadline:
                raise LimitError(f"it ran for more than {self._seconds:.3g} seconds")
            time.sleep(0)
            self._next_pause = time.monotonic() + _PAUSE_EVERY

    def require(self, size: int) -> None:
        """Check the time, and that a value of this size may be built."""
        self.tick()
        if size > self._largest or self._built > _ALL_VALUES * self._largest:
            raise LimitError(f"it builds more than the {self._largest:,} characters that these messages allow")

    def size(self, value: Any) -> int:
        """About how many characters `value` prints as. A list counts again wherever it is repeated."""
        if isinstance(value, str | bytes):
            self._built += len(value)
            return len(value)
        if isinstance(value, int):
            return value.bit_length() ** 2 // 64  # arithmetic on long integers takes quadratic time
        if not isinstance(value, list | tuple | dict):
            return 1
        if id(value) not in self._containers:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            self._built += _ITEM_SIZE * len(items)
            self._containers[id(value)] = value, _ITEM_SIZE * len(items) + sum(map(self.size, items))
        return self._containers[id(value)][1]


_BUDGET: ContextVar[_Budget] = ContextVar("budget")


def _checked(value: Any) -> Any:
    budget = _BUDGET.get()
    budget.require(budget.size(value))
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    tick = _BUDGET.get().tick
    for item in items:
        tick()
        yield item


# The filters and string methods that can make a huge value from small ones in one step, which is too late to measure.
# Each gives the number of places in its subject where it may insert an argument, or that many spaces.
_INSERTIONS: dict[str, Callable[[Any, list[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"), lambda *_: 1),
    "expandtabs": lambda text, _: len(text),
    "format": lambda text, _: text.count("%") + text.count("{"),
    "format_map": lambda text, _: text.count("{"),
    "indent": lambda text, _: str(text).count("\n") + 1,
    "replace": lambda text, arguments: str(text).count(str(arguments[0])),
    "translate": lambda text, _: len(text),
}


def _require_room(name: str, subject: Any, arguments: list[Any]) -> None:
    budget = _BUDGET.get()
    widths = [abs(argument) if isinstance(argument, int) else budget.size(argument) for argument in arguments]
    if name.startswith("format"):  # a width may also stand in the pattern
        widths += [int(digits[:20]) for digits in re.findall(r"[%:][^\d%{}]{0,20}(?:\d*\.)?(\d+)", subject)]
    budget.require(_INSERTIONS[name](subject, arguments) * max(widths, default=0))


def _join(items: Iterable[Any], separator: str = "") -> str:
    require, parts, size = _BUDGET.get().require, [], 0
    for item in items:
        parts.append(item)
        size += len(item) + len(separator)
        require(size)
    return separator.join(parts)


def _metered(name: str, function: Any) -> Callable[..., Any]:
    """A filter or test that reports to the budget."""
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some of them a context first

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if name in _INSERTIONS:
            _require_room(name, args[first], [*args[first + 1 :], *kwargs.values()])
        elif name == "join":
            items, separator = list(args[first]), (*args[first + 1 :], kwargs.get("d", ""))[0]
            _BUDGET.get().require(len(items) * len(str(separator)))
            args = (*args[:first], items, *args[first + 1 :])
        return _checked(function(*args, **kwargs))

    return metered


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | str | None = None, **options: Any) -> str:
    """Unlike Jinja's own, it leaves "<" and "é" as they are."""
    _require_room("center", value, [indent])
    pieces = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options).iterencode(value)
    return _join(map(_checked, pieces))


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class _GenerationTag(ext.Extension):
    """Marks an assistant's words for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))
    concat = staticmethod(_join)

    def __init__(self) -> None:
        extensions = [_GenerationTag, ext.LoopControlExtension]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=_checked)
        for name in ("urlize", "wordwrap", "pprint"):  # for web pages, and hard to bound
            del self.filters[name]
        del self.globals["lipsum"]
        self.filters = {name: _metered(name, function) for name, function in self.filters.items()}
        self.tests = {name: _metered(name, function) for name, function in self.tests.items()}
        self.filters |= {"tojson": _to_json, "_checked": _checked, "_timed": _timed}
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda pattern: time.strftime(pattern)}

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join" and isinstance(subject, str):
            return _checked(_join(args[0], subject))
        if name in _INSERTIONS and isinstance(subject, str | bytes | int):
            given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            _require_room(name, subject, [*args, *given])
        if name in _BACKWARD_SEARCHES and isinstance(subject, str | bytes):
            sought = next(iter((*args, kwargs.get("sep"))))
            if isinstance(sought, str | bytes) and len(subject) * len(sought) > _MOST_COMPARISONS:
                raise LimitError(f"it searches a long text from its end for {len(sought):,} characters")
        _BUDGET.get().tick()
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if operator == "%" and isinstance(left, str):
            _require_room("format", left, list(right) if isinstance(right, tuple) else [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.require((left.bit_length() * max(right, 0)) ** 2 // 64)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            budget.require(0 if isinstance(repeated, float) else budget.size(repeated) * times)
        return _checked(super().call_binop(context, operator, left, right))


class _Instrumenter(visitor.NodeTransformer):
    """Makes loops, literals, slices and `~` report too, since the sandbox has no hook for them."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_timed", node.iter)
        if isinstance(node, nodes.Concat):
            return _through("join", _through("_checked", nodes.List(node.nodes, lineno=node.lineno)))
        is_literal = isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through("_checked", node) if is_literal or is_slice else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


_ENVIRONMENT = _Environment()


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise LimitError(f"it has more than {MAX_TEMPLATE_CHARACTERS:,} characters")
    tree = _Instrumenter().visit(_ENVIRONMENT.parse(source))
    assert isinstance(tree, nodes.Template)
    tree.set_environment(_ENVIRONMENT)
    return _ENVIRONMENT.from_string(tree)


@lru_cache(maxsize=16)
def variable_names(source: str) -> frozenset[str]:
    """The variables that a template names. One that cannot be parsed has none, and `render` says why."""
    with suppress(TemplateSyntaxError, RecursionError):
        if len(source) <= MAX_TEMPLATE_CHARACTERS:
            return frozenset(node.name for node in _ENVIRONMENT.parse(source).find_all(nodes.Name))
    return frozenset()


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The text of the template `source`. It raises Jinja's errors, `LimitError`, and whatever the template does."""
    token = _BUDGET.set(_Budget(variables))
    try:
        return _compile(source).render(variables)
    finally:
        _BUDGET.reset(token)
