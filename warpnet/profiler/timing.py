"""What the timer of a device gives, and how often it runs a program."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.program import Node
from warpnet.profiler.workloads import Workload

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 25, 0.25


class Timing(NamedTuple):
    """The ops as the device ran them, each with its kernels, and the seconds of several runs."""

    nodes: Sequence[Node]
    kernels: list[tuple[str, ...]]
    each: Array
    """`[runs, ops]`."""
    whole: Array
    """`[runs]`, with no clock between the ops."""


class Timer(Protocol):
    """Times programs on one device."""

    def describe(self) -> str:
        """The hardware. Ceilings are measured once for each description."""

    def arithmetic(self, dtype: str) -> str:
        """The dtype whose ceiling holds for operands of `dtype`."""

    def square_product(self, dtype: str) -> tuple[int, int, int]:
        """M, N and K of a product at which the device is at its fastest."""

    def streamed_bytes(self) -> int:
        """A size far beyond its caches."""

    def time(self, workload: Workload) -> Timing:
        """Run the workload several times, op by op and as a whole."""


def sample(by_op: Callable[[], Array], whole: Callable[[], float]) -> tuple[Array, Array]:
    """`Timing.each` and `whole`. After one run to warm up, the two take turns, so that a drift touches both alike."""
    whole()
    runs: list[tuple[Array, float]] = []
    end = time.perf_counter() + _SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
        runs.append((by_op(), whole()))
    return np.array([each for each, _ in runs]), np.array([seconds for _, seconds in runs])
