"""`graph`: a function of tensors, recorded once for each shape and then replayed.

A recording holds the weights that the function used. So that it never outlives them, it also notes where it found
them, and each call first compares those places with what they held.
"""

from __future__ import annotations

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any

from warpnet.core import checks, ops
from warpnet.core.program import Program, evaluate, record
from warpnet.core.tap import TAP
from warpnet.core.tensor import Symbol, Tensor
from warpnet.errors import InputError, InputTypeError

_ABSENT = object()
_recording: ContextVar[_Watch | None] = ContextVar("recording", default=None)


class Watched:
    """An object whose attributes a graph depends on once it has read them; the base of `nn.Module`."""

    if not TYPE_CHECKING:  # a type checker would take every misspelt attribute for a real one

        def __getattribute__(self, name):
            if (watch := _recording.get()) is not None:
                attributes = object.__getattribute__(self, "__dict__")
                for read in tuple(attributes) if name == "__dict__" else (name,):
                    watch.add((id(attributes), read), partial(attributes.get, read, _ABSENT))
            return object.__getattribute__(self, name)


def _snapshot(value: Any) -> Any:
    """A copy of nested containers that equals them until an item is replaced; tensors compare by identity."""
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_snapshot, value))
    return value


def _holds_weights(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_weights, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | Watched)


def _same(a: list[Any], b: list[Any]) -> bool:
    try:
        return a == b
    except (ValueError, RuntimeError):  # an array was replaced, and arrays compare element by element
        return False


class _Watch:
    """The places that one recording read, and what each held."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[Callable[[], Any], Any]] = {}

    def add_variables(self, function: Any) -> None:
        """Watch those of `function`'s closure and global variables that hold tensors or modules."""
        function = getattr(function, "__func__", function)
        if inspect.isfunction(function):
            variables = [partial(getattr, cell, "cell_contents", None) for cell in function.__closure__ or ()]
            variables += [partial(function.__globals__.get, name) for name in function.__code__.co_names]
            for read in variables:
                if _holds_weights(read()):
                    self.add(read, read)

    def add(self, key: Hashable, read: Callable[[], Any]) -> None:
        if key not in self._places:
            self._places[key] = read, _snapshot(read())

    def finish(self) -> Callable[[], bool]:
        """A test that nothing has changed. It leaves out what the function itself updates, such as a counter."""
        kept = [(read, held) for read, held in self._places.values() if _holds_weights(held) or _same([read()], [held])]
        values = [held for _, held in kept]
        return lambda: _same([read() for read, _ in kept], values)


def _flatten(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Append the tensors in nested containers to `tensors`, and return a key that describes everything else."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype, value._backend
    kind: Any = type(value)
    if isinstance(value, tuple | list):
        return kind, *[_flatten(item, tensors) for item in value]
    if isinstance(value, dict):
        return kind, *[(key, _flatten(item, tensors)) for key, item in value.items()]
    opaque = kind.__hash__ is object.__hash__ and not (value is None or callable(value))
    if opaque or not isinstance(value, Hashable):
        raise InputTypeError(
            f"graph: an argument or result of type {kind.__name__} could change unnoticed between calls; use tensors, "
            "modules, numbers and strings, in tuples, lists and dicts"
        )
    return kind, value.hex() if isinstance(value, float) else value  # 0.0 equals -0.0, and NaN not even itself


def _rebuild(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value` with the next of `tensors` in each tensor's place."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_rebuild(item, tensors) for item in value])
    if isinstance(value, dict):
        rebuilt = value.copy()
        rebuilt.update({key: _rebuild(item, tensors) for key, item in value.items()})
        return rebuilt
    return value


def _is_stand_in(tensor: Tensor) -> bool:
    return isinstance(tensor._memory, Symbol)


def _lookups(program: Program) -> list[tuple[Program, int]]:
    """For each embedding: what gives those of its ids that come from the arguments, and the table's rows."""
    makers = {result._memory: (op, results) for op, results in program.nodes for result in results}

    def sources(ids: Tensor, count: int) -> list[Program]:
        if not _is_stand_in(ids):
            checks.ids_in_range("embedding", ids.numpy(), count)
            return []
        if ids._memory not in makers:
            return [Program(program.inputs, (), (ids,))]
        op, _ = node = makers[ids._memory]
        if isinstance(op, ops.Select) and op.x._memory not in makers:
            return [Program(program.inputs, (node,), (ids,))]
        if isinstance(op, ops.Select | ops.Concat):
            return [source for tensor in op.reads() for source in sources(tensor, count)]
        if isinstance(op, ops.Reduce) and op.mode == "argmax" and op.x.shape[1] <= count:
            return []
        raise InputError(
            "graph: embedding ids computed inside the function cannot have their range checked; "
            "compute them outside and pass them as an argument"
        )

    pairs = [pair for op, _ in program.nodes if isinstance(op, ops.Embed) for pair in op.lookups]
    return [(source, table.shape[0]) for table, ids in pairs for source in sources(ids, table.shape[0])]


class _Recording:
    """One function at one set of shapes."""

    def __init__(self, function: Callable[..., Any], arguments: Any, inputs: Sequence[Tensor]) -> None:
        backend = inputs[0]._backend
        if any(tensor._backend is not backend for tensor in inputs):
            devices = " and ".join(sorted({tensor.device for tensor in inputs}))
            raise InputError(f"graph: the arguments are on {devices}; move them with .to(device=...)")
        self._outputs: list[Tensor] = []

        def flat(*stand_ins: Tensor) -> list[Tensor]:
            args, kwargs = _rebuild(arguments, iter(stand_ins))
            result = function(*args, **kwargs)
            _flatten(result, self._outputs)
            self._result = _rebuild(result, iter(self._outputs))
            return list(filter(_is_stand_in, self._outputs))

        watch = _Watch()
        watch.add_variables(function)
        token = _recording.set(watch)
        try:
            program = record(flat, backend, [(tensor.shape, tensor.dtype) for tensor in inputs])
        finally:
            _recording.reset(token)
        self.is_current = watch.finish()
        self._lookups = _lookups(program)
        self._program, self._replay = program, backend.replayer(program)

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        for source, count in self._lookups:
            (ids,) = evaluate(source, inputs, ops.Op.run_all)
            checks.ids_in_range("embedding", ids.numpy(), count)
        if (tap := TAP.get()) is not None:
            tap.note_graph(self._program, inputs)
        fresh = iter(self._replay(inputs))
        return _rebuild(self._result, (next(fresh) if _is_stand_in(output) else output for output in self._outputs))


class Graph:
    """What `graph` returns: call it as you would the function."""

    def __init__(self, function: Callable[..., Any], max_recordings: int) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._max_recordings = max_recordings
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (watch := _recording.get()) is not None:
            watch.add_variables(self._function)
            return self._function(*args, **kwargs)
        inputs: list[Tensor] = []
        key = _flatten((args, kwargs), inputs)
        if not inputs or any(map(_is_stand_in, inputs)):
            return self._function(*args, **kwargs)
        with self._lock:
            recording = self._recordings.get(key)
            if recording is None or not recording.is_current():
                # Every stale recording goes now, since each keeps the old weights in memory.
                self._recordings = OrderedDict(item for item in self._recordings.items() if item[1].is_current())
                recording = self._recordings[key] = _Recording(self._function, (args, kwargs), inputs)
            self._recordings.move_to_end(key)
            if len(self._recordings) > self._max_recordings:
                self._recordings.popitem(last=False)
        return recording(inputs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._function, self._max_recordings)


def graph(function: Callable[..., Any], *, max_recordings: int = 32) -> Graph:
    """`function`, recorded once for each set of shapes, dtypes and other arguments, then replayed.

    On a GPU a replay is one CUDA graph. Arguments and results are tensors and plain values, in any nesting of tuples,
    lists and dicts. The function cannot read a tensor's values, and its Python side effects happen only while it is
    recorded. It is recorded again when a module that it read has changed, or when one of its own global or closure
    variables holds other tensors or modules. The `max_recordings` most recently used recordings are kept.
    """
    if not callable(function):
        raise InputTypeError(f"graph: expected a function or a module, got {type(function).__name__}")
    if not isinstance(max_recordings, int) or max_recordings < 1:
        raise InputError(f"graph: max_recordings must be a positive integer, got {max_recordings!r}")
    return Graph(function, max_recordings)
