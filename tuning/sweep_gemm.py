"""Times GEMM plans as lone launches on cold operands, many problems to a profiler session."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from benchmarks.harness import timing
from warpnet.backends import get_backend
from warpnet.backends.cuda.launch import ACTIVATIONS
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan, ceil_div

_ROUNDS = 3
_TOGETHER = 12  # problems; starting the profiler costs more than timing one


class _Pool:
    """Random operands, handed out in turn so that none is still in L2, and one place for every result."""

    def __init__(self) -> None:
        self._values = torch.randn(2**30, dtype=torch.bfloat16, device="cuda")
        self._out = torch.empty(2**29, dtype=torch.bfloat16, device="cuda")
        self._end, self._base = 0, self._values.data_ptr()
        self._gpu = get_backend("cuda").gpu

    def _take(self, count: int) -> int:
        count = ceil_div(count, 256) * 256
        self._end = count + self._end * (self._end + count <= len(self._values))
        return self._end - count

    def _matrix(self, rows: int, columns: int) -> torch.Tensor:
        first = self._take(rows * columns)
        return self._values[first : first + rows * columns].view(rows, columns)

    def launch(self, problem: Gemm, plan: GemmPlan) -> Callable[[], None]:
        m, n, k = problem[:3]
        counts = {"x": m * k, "weight": n * k << problem.gated}
        counts |= {"bias": n} if problem.activated or problem.residual else {}
        counts |= {"residual": m * n << problem.wide} if problem.residual else {}
        params = {"m": m, "n": n, "k": k, "batch": 1, "out": self._out.data_ptr(), "gated": problem.gated}
        params |= {"activation": ACTIVATIONS.index("gelu" if problem.activated else None), "wide": problem.wide}
        params |= {"rows_aligned": not problem.misaligned, **plan.schedule}
        name, stream = f"{plan.kernel}.{problem.dtype}", self._gpu.current_stream()

        def call() -> None:
            operands = {operand: self._base + 2 * self._take(count) for operand, count in counts.items()}
            self._gpu.launch([(name, params | operands)], stream)

        return call

    def peer(self, problem: Gemm) -> Callable[[], object]:
        m, n, k = problem.m, problem.n << problem.gated, problem.k
        out = self._out[: m * n].view(m, n)
        return lambda: torch.mm(self._matrix(m, k), self._matrix(n, k).T, out=out)


def times(
    problems: Iterable[Gemm], rivals: Callable[[Gemm], Sequence[GemmPlan]]
) -> Iterator[tuple[Gemm, dict[Any, float]]]:
    """The microseconds of each problem under each of its `rivals`, and of cuBLAS's plain product as `"peer"`."""
    pool, problems = _Pool(), iter(problems)
    while group := list(islice(problems, _TOGETHER)):
        rivalries = [
            {plan: pool.launch(problem, plan) for plan in rivals(problem)} | {"peer": pool.peer(problem)}
            for problem in group
        ]
        # Each call is made twice in a row, and only the second counts: by then its code is cached, as in a benchmark.
        order = [call for calls in rivalries for _ in range(_ROUNDS) for call in calls.values() for _ in range(2)]
        found = iter(timing.time_each(order)[1::2])
        for problem, calls in zip(group, rivalries, strict=True):
            samples = np.fromiter(found, float, _ROUNDS * len(calls)).reshape(_ROUNDS, -1)
            yield problem, dict(zip(calls, np.median(samples, 0).round(2).tolist(), strict=True))
