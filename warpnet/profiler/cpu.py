"""The CPU's `Timer`. It reads the clock between the ops of a whole pass, so each finds the caches as it really does."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from warpnet.backends.native.library import chosen_variant
from warpnet.backends.native.lowering import has_kernel
from warpnet.backends.native.replay import replay_of
from warpnet.core.dtypes import Array
from warpnet.profiler.timing import Timing, sample
from warpnet.profiler.workloads import Workload
from warpnet.tasks.encode.threads import BLAS


class CpuTimer:
    """The CPU computes in float32 whatever the dtype."""

    def describe(self) -> str:
        name, threads = platform.processor() or platform.machine(), BLAS.threads()
        with suppress(OSError, StopIteration):
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return f"{name}, {threads} BLAS thread{'s' * (threads > 1)}"

    def arithmetic(self, dtype: str) -> str:
        return "float32"

    def square_product(self, dtype: str) -> tuple[int, int, int]:
        side = 1024 if BLAS.threads() <= 4 else 2048
        return side, side, side

    def streamed_bytes(self) -> int:
        return (256 if BLAS.threads() <= 4 else 1024) << 20

    def time(self, workload: Workload) -> Timing:
        variant, program = chosen_variant(), workload.program
        replay, in_steps = replay_of(program, variant), replay_of(program, variant, op_by_op=True)
        kernels: list[tuple[str, ...]] = [
            (variant if variant and has_kernel(*node) else "numpy",) for node in program.nodes
        ]

        def by_op() -> Array:
            marks = []

            def walk(items: list[Any]) -> Iterator[Any]:
                for item in items:
                    marks.append(perf_counter())
                    yield item
                marks.append(perf_counter())

            in_steps(workload.arrays, walk)
            return np.diff(marks)

        def whole() -> float:
            started = perf_counter()
            replay(workload.arrays)
            return perf_counter() - started

        return Timing(program.nodes, kernels, *sample(by_op, whole))
