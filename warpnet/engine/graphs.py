"""The compiled programs of an engine's steps, by shape.

On a GPU a new shape takes 20 to 40 ms to compile, which is many steps. So a few large shapes are compiled at the start.
When a step needs a new one, the smallest of those that holds it serves, while a thread compiles the one that fits.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextvars import Context
from typing import NamedTuple

from warpnet.core.backend import CompiledStep, StepRunner
from warpnet.core.background import collector_paused, enter_background
from warpnet.core.kernels import KERNEL_CHOICE, KernelChoice
from warpnet.engine.program import StepProgram
from warpnet.engine.step import StepShape

_MOST_BUCKETS, _MOST_EXACT_SHAPES = 512, 16

_Key = tuple[StepShape, KernelChoice]


class StepGraph(NamedTuple):
    """A compiled step, with the field of `StepResults` that each of its outputs is."""

    shape: StepShape
    compiled: CompiledStep
    fields: list[str]


class StepGraphs:
    """With `pads`, shapes are rounded up to buckets. Without, each is recorded as it comes, which takes little."""

    def __init__(self, program: StepProgram, runner: StepRunner, *, pads: bool) -> None:
        self._program, self._runner, self._pads = program, runner, pads
        self._ready: OrderedDict[_Key, StepGraph] = OrderedDict()
        self._lock = threading.Condition()
        self._orders: OrderedDict[_Key, None] = OrderedDict()  # the last is compiled first
        self._failed: set[_Key] = set()
        self._thread: threading.Thread | None = None
        self._closed = False

    def get(self, shape: StepShape, kernels: KernelChoice, *, exact: bool = True) -> StepGraph:
        """A graph that holds `shape`. Only an `exact` one is the same each time, and so gives the same bits."""
        key = self._key(shape, kernels)
        with self._lock:
            if graph := self._ready.get(key):
                self._ready.move_to_end(key)
                return graph
            others = () if exact or not self._pads else self._ready
            larger = [other for other in others if other[1] == kernels and other[0].holds(shape)]
            if larger:
                least = min(larger, key=lambda other: (other[0].rows, other[0]))
                self._ready.move_to_end(least)
                graph = self._ready[least]
        if not graph:
            return Context().run(self._compile, key)
        self.order([shape], kernels)
        return graph

    def order(self, shapes: Iterable[StepShape], kernels: KernelChoice) -> None:
        """Have these compiled in the background, the last first, and before any that were ordered earlier."""
        with self._lock:
            for key in (self._key(shape, kernels) for shape in shapes):
                if key not in self._ready and key not in self._failed:
                    self._orders[key] = None
                    self._orders.move_to_end(key)
            self._lock.notify()
        if self._thread is None and self._orders:
            self._thread = threading.Thread(target=self._work, name="warpnet-compiler", daemon=True)
            self._thread.start()

    def is_compiler_thread(self) -> bool:
        """Whether the caller is the thread that compiles ahead, as a finaliser may be."""
        return threading.current_thread() is self._thread

    def close(self) -> None:
        """Wait for the shape that is being compiled, and drop the other orders."""
        with self._lock:
            self._closed = True
            self._lock.notify()
        if self._thread and not self.is_compiler_thread():
            self._thread.join()

    def _key(self, shape: StepShape, kernels: KernelChoice) -> _Key:
        if self._program.draft:  # whose context may be the shorter, so that its positions need a bound
            shape = shape._replace(rewinds=True)
        if self._program.layout.recurrent and not shape.recurrent:  # it was forecast
            shape = shape._replace(recurrent=True)
        if self._program.hearing:  # as all its requests are, so that the shapes compiled ahead serve them
            shape = shape._replace(encoded=True, logprobs=True)
        return shape.bucket() if self._pads else shape, kernels

    def _work(self) -> None:
        enter_background()
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._orders or self._closed)
                if self._closed:
                    return
                key, _ = self._orders.popitem()
            try:
                if key not in self._ready:
                    self._compile(key)
            except Exception:  # a larger graph goes on serving, and a step that needs this one will meet the error
                self._failed.add(key)

    def _compile(self, key: _Key) -> StepGraph:
        shape, kernels = key
        KERNEL_CHOICE.set(kernels)
        with collector_paused():
            program, fields = self._program.record(shape)
            graph = StepGraph(shape, self._runner.compile(program), fields)
            del program
        with self._lock:
            self._ready[key] = graph
            if len(self._ready) > (_MOST_BUCKETS if self._pads else _MOST_EXACT_SHAPES):
                self._ready.popitem(last=False)
        return graph
