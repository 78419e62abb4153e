"""Times GEMM plans as lone launches on cold operands, many problems to a profiler session."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tuning.synthetic_network import RandomSource
from tuning.variants import choosing
from warpnet.backends.cuda.launch import address
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.linear import gemm_cost
from warpnet.backends.cuda.ops.linear.gemm import emit_gemm
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan, gemm_plans
from warpnet.backends.cuda.target import Target, round_up
from warpnet.core.ops import Linear
from warpnet.core.tensor import Tensor, stand_in

POOL_BYTES = 1 << 31
_ROUNDS = 3
_LARGE_PRODUCTS = 3e10  # beyond this a timing is slow, and plans differ less

Timings = tuple[Any, dict[Any, float]]
"""A problem, and its microseconds under each plan."""


def rivals(problem: Gemm, target: Target) -> list[GemmPlan]:
    """The Hopper plans worth timing: the favourites of the stored model, of its formula alone, and of each kernel."""
    plans = [plan for plan in gemm_plans(problem, target) if plan.blocks]
    table, model = np.array([gemm_cost.describe(plan, problem, target) for plan in plans], float), gemm_cost.fitted()
    count, slack = (7, 1.2) if math.prod(problem[:3]) > _LARGE_PRODUCTS else (11, 1.45)
    found = []
    for costs in (model(table), gemm_cost.formula(gemm_cost.Work(*table.T), model.rates)):
        near = [plans[index] for index in costs.argsort() if costs[index] <= slack * costs.min()]
        best_of_kernel = {plan.kernel: plan for plan in reversed(near)}
        found += [*near[:count], *sorted(best_of_kernel.values(), key=near.index)[:count]]
    return list(dict.fromkeys(found))


class LoneLaunches:
    """Hands out random operands in turn, so that none is still in L2. Every result goes to one place."""

    def __init__(self, source: RandomSource) -> None:
        self._backend, self._end = source.backend, 0
        self._pool, self._out = (source.random((POOL_BYTES // 2,), "bfloat16") for _ in range(2))
        with self._backend.gpu.active():
            self._stream = self._backend.gpu.current_stream()

    def times(self, problems: Sequence[Gemm], timing: Any) -> Iterator[Timings]:
        """Each problem under each of its `rivals`. `timing` is `benchmarks.harness.timing`."""
        target = self._backend.target
        calls = [{plan: self._call(problem, plan) for plan in rivals(problem, target)} for problem in problems]
        # Each call is made twice in a row, and only the second counts: by then its code is cached, as in a benchmark.
        order = [call for own in calls for _ in range(_ROUNDS) for call in own.values() for _ in range(2)]
        found = iter(timing.time_each(order)[1::2])
        for problem, own in zip(problems, calls, strict=True):
            samples = np.fromiter(found, float, _ROUNDS * len(own)).reshape(_ROUNDS, -1)
            yield problem, dict(zip(own, np.median(samples, 0).tolist(), strict=True))

    def _take(self, nbytes: int) -> int:
        nbytes = round_up(nbytes, 512)
        assert nbytes <= POOL_BYTES
        start = self._end if self._end + nbytes <= POOL_BYTES else 0
        self._end = start + nbytes
        return address(self._pool) + start

    def _call(self, problem: Gemm, plan: GemmPlan) -> Callable[[], None]:
        def symbol(*shape: int, dtype: str = problem.dtype) -> Tensor:
            return stand_in(shape, dtype, self._backend)

        def choose(lowered: Gemm, _: GemmPlan) -> GemmPlan:
            assert lowered == problem
            return plan

        (m, n, k), rows, dtype = problem[:3], problem.weight_rows, "float32" if problem.fp32_out else problem.dtype
        op = Linear(
            symbol(1, m, k),
            symbol(1, rows, k),
            bias=symbol(rows) if problem.activated or problem.residual else None,
            activation="gelu" if problem.activated else None,
            residual=symbol(m, n, dtype=dtype) if problem.residual else None,
            gated=problem.gated,
        )
        lowering, out = Lowering(self._backend.target, in_graph=False), symbol(m, n, dtype=dtype)
        assert out.nbytes <= POOL_BYTES
        with choosing(choose):
            emit_gemm(lowering, op, op.x, op.weight, out)
        (launch,), operands = lowering.launches, [(tensor._memory, tensor.nbytes) for tensor in op.reads()]

        def call() -> None:
            placed = {memory: self._take(nbytes) for memory, nbytes in operands} | {out._memory: address(self._out)}
            self._backend.gpu.launch([launch.bind(placed)], self._stream)

        return call
