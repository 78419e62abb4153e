"""A device's ceilings: the best that WarpNet's own ops reach on it, measured once in a process."""

import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial

import numpy as np

from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.ops import Linear, Op
from warpnet.core.program import record
from warpnet.core.tensor import Tensor
from warpnet.profiler.records import Ceilings
from warpnet.profiler.timing import Timer
from warpnet.profiler.workloads import Workload, eager, noise

_KIND = "ceiling"
_ROW, _CHAIN = 4096, 64

_known: dict[tuple[str, str, str], float] = {}
_turn = threading.Lock()  # two measurements at once would each see half of the device


def ceilings(backend: Backend, timer: Timer, arithmetic: Iterable[str]) -> Ceilings:
    """The ceilings for these dtypes, from the fastest kernels whatever `use_kernels` says."""
    hardware = timer.describe()

    def known(name: str, measure: Callable[[Backend, Timer], float]) -> float:
        with _turn:
            if (key := (backend.name, hardware, name)) not in _known:
                _known[key] = Context().run(measure, backend, timer)
            return _known[key]

    flops = {dtype: known(dtype, partial(_flops, dtype)) for dtype in sorted(arithmetic)}
    return Ceilings(backend.name, hardware, flops, known("bandwidth", _bandwidth), known("launch", _launch))


def _best(backend: Backend, timer: Timer, op: Op) -> float:
    return float(timer.time(eager(backend, op)._replace(kind=_KIND)).each.min())


def _flops(dtype: str, backend: Backend, timer: Timer) -> float:
    m, n, k = timer.square_product(dtype)
    return 2 * m * n * k / _best(backend, timer, Linear(noise(backend, (m, k), dtype), noise(backend, (n, k), dtype)))


def _bandwidth(backend: Backend, timer: Timer) -> float:
    """A matrix times a vector only reads, which memory does fastest, and it uses all of a CPU's threads."""
    dtype = timer.arithmetic("float16")
    rows = min(timer.streamed_bytes(), backend.free_bytes() // 2) // (_ROW * dtypes.NUMPY[dtype].itemsize)
    matrix = noise(backend, (max(rows // 256, 1) * 256, _ROW), dtype)
    vector = noise(backend, (1, _ROW), dtype)
    return matrix.nbytes / min(_best(backend, timer, Linear(vector, matrix, dtype=out)) for out in {dtype, "float32"})


def _launch(backend: Backend, timer: Timer) -> float:
    """The time of an op with next to nothing to do."""

    def chain(x: Tensor) -> list[Tensor]:
        for _ in range(_CHAIN):
            x = x + 1.0
        return [x]

    program = record(chain, backend, [((4,), "float32")])
    return float(timer.time(Workload(_KIND, backend, program, [np.zeros(4, np.float32)])).each.mean(1).min())
