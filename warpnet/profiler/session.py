"""`profile`, and the notes that it takes. It keeps one call of each kind and size, and counts the rest."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from copy import deepcopy
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from warpnet.core.backend import Backend, Ranks
from warpnet.core.dtypes import Array
from warpnet.core.kernels import KERNEL_CHOICE, KernelChoice
from warpnet.core.ops import Embed, Map, Op
from warpnet.core.program import Program
from warpnet.core.tap import OPEN, TAP
from warpnet.core.tensor import Tensor
from warpnet.engine.program import StepProgram
from warpnet.engine.step import Entry, shape_of
from warpnet.errors import InputError, InputTypeError, UnsupportedError
from warpnet.profiler import workloads
from warpnet.profiler.measure import join_eager, measure
from warpnet.profiler.records import Pass
from warpnet.profiler.report import Report

Rebuild = Callable[[], workloads.Workload]


class _Key(NamedTuple):
    call: Hashable
    kernels: KernelChoice


@contextmanager
def profile(title: str = "WarpNet profile") -> Iterator[Report]:
    """Profile the calls that this thread makes inside the block. The report can be read once the block has ended.

    The calls run as they always do. Each kind and size of call is then run a few times more, on the side, to time it.
    """
    if not isinstance(title, str):
        raise InputTypeError(f"profile: the title must be a str, got {type(title).__name__}")
    if TAP.get() in OPEN:
        raise InputError("profile: another profile is open in this thread; end that one first")
    session, report = Session(), Report(title)
    token = TAP.set(session)
    OPEN.add(session)
    started = time.perf_counter()
    try:
        yield report
    finally:
        seconds = time.perf_counter() - started
        calls = session.close()
        TAP.reset(token)
    report._finish(join_eager([Context().run(_measure, *call) for call in calls]), seconds)


def _measure(kernels: KernelChoice, rebuild: Rebuild, count: int) -> Pass:
    KERNEL_CHOICE.set(kernels)
    return measure(rebuild(), count)


class Session:
    """Hears of calls from any thread that has it as its `TAP`, until it is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[_Key, Rebuild] = {}
        self._counts: Counter[_Key] = Counter()

    def close(self) -> list[tuple[KernelChoice, Rebuild, int]]:
        """Hand over the notes. A stream may hold the session for longer, and must not hold other models through it."""
        with self._lock:
            OPEN.discard(self)
            calls = [(key.kernels, rebuild, self._counts[key]) for key, rebuild in self._calls.items()]
            self._calls, self._counts = {}, Counter()
        return calls

    def execute(self, backend: Backend, op: Op) -> list[Tensor]:
        """Run an eager op, and note it."""
        results = backend.execute(op)
        if not op.writes() and results[0].size:  # to run it again would write to state that has moved on
            self._note(_signature(op), lambda: partial(workloads.eager, backend, _with_own_ids(op)))
        return results

    def note_graph(self, program: Program, inputs: Sequence[Tensor], kind: str = "graph") -> None:
        """Note a replay of a program. The note keeps the program alive, so its id stays its own."""
        if program.nodes:
            self._note(id(program), lambda: partial(workloads.graph, program, [each.numpy() for each in inputs], kind))

    @contextmanager
    def batch(
        self, backend: Backend, function: Callable[..., Tensor], settings: Hashable, array: Array, count: int
    ) -> Iterator[None]:
        """Note the batch of `count` inputs that the block starts, and none of the ops that it is made of."""
        token = TAP.set(None)
        try:
            yield
        finally:
            TAP.reset(token)
        output = settings[-1] if isinstance(settings, tuple) else settings
        key = function, output, array.dtype, *_classes(array.size, count)
        self._note(
            key,
            lambda: _on_one_device(backend, partial(workloads.batch, backend, function, settings, array.copy(), count)),
        )

    def note_step(self, program: StepProgram, entries: Sequence[Entry], drafts: int) -> None:
        """Note a decoder's step."""
        shape = shape_of(entries, drafts)
        key = program, not shape.tokens, drafts, *_classes(shape.rows, len(entries), shape.pages)
        backend = program.cache.tokens._backend
        self._note(
            key, lambda: _on_one_device(backend, partial(workloads.step, program, deepcopy(list(entries)), drafts))
        )

    def _note(self, call: Hashable, keep: Callable[[], Rebuild]) -> None:
        key = _Key(call, KERNEL_CHOICE.get())
        with self._lock:
            if self in OPEN:
                if key not in self._calls:
                    self._calls[key] = keep()
                self._counts[key] += 1


def _on_one_device(backend: Backend, rebuild: Rebuild) -> Rebuild:
    """A split model is refused when the profile ends, since the step that is being noted may have other callers."""

    def refuse() -> workloads.Workload:
        raise UnsupportedError(f"profile: the model is split among {backend.name}; load it on one device to profile it")

    return refuse if isinstance(backend, Ranks) else rebuild


def _classes(*sizes: int) -> list[int]:
    """Sizes share a class up to each power of two."""
    return [(size - 1).bit_length() for size in sizes]


def _signature(value: Any) -> Any:
    """All about an op that can change its time."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value._backend
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    if isinstance(value, Map) and not isinstance(value.other, Tensor):
        return _signature(value.x), value.combine, value.activation, value.dtype
    if is_dataclass(value):
        return type(value), *(_signature(getattr(value, field.name)) for field in fields(value))
    return repr(value)


def _with_own_ids(op: Op) -> Op:
    """Ids were checked for this call only, and their memory may be another library's to change."""
    if not isinstance(op, Embed):
        return op
    return replace(op, lookups=tuple((table, ids._backend.upload(ids.numpy())) for table, ids in op.lookups))
