"""Picks how many threads share a row of a softmax or a norm, and how many 16-byte vectors each holds."""

from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.gemm_plans import ceil_div
from warpnet.backends.cuda.settings import Target

_MAX_THREADS = 512
_VECTORS = {"norm": (2, 3, 4, 8), "sumnorm": (2, 3, 4), "softmax": (2, 3, 4, 8)}
_HANDICAPS = {2: 0.12, 3: 0.03, 4: 0, 8: 0.09}  # fewer vectors keep less in flight, and more leave fewer warps


class Rows(NamedTuple):
    """A problem: `rows` rows that each span `vectors` vectors."""

    family: str
    rows: int
    vectors: int


class RowPlan(NamedTuple):
    """A schedule: `threads` threads in each of `cluster` blocks share one row."""

    family: str
    vectors: int  # for each thread; 0 streams the row instead of holding it
    threads: int
    cluster: int = 1

    @property
    def kernel(self) -> str:
        return f"{self.family}_{self.vectors or 'streaming'}"


def row_plans(problem: Rows, target: Target) -> list[RowPlan]:
    """For each kernel and cluster size, the plan with the fewest threads that holds a row."""
    plans = []
    for cluster in (1, 2, 4, 8) if target.hopper and problem.family == "softmax" else (1,):
        for vectors in _VECTORS[problem.family]:
            needed = ceil_div(problem.vectors, vectors * cluster)
            threads = 1 << (needed - 1).bit_length() if needed <= 32 else ceil_div(needed, 32) * 32
            if threads <= _MAX_THREADS and (cluster == 1 or (threads > 32 and target.cluster_room[cluster])):
                plans.append(RowPlan(problem.family, vectors, threads, cluster))
    return [*plans, RowPlan(problem.family, 0, _MAX_THREADS)]


def _cost(plan: RowPlan, problem: Rows, target: Target) -> float:
    if not plan.vectors:
        return 1e9
    threads = plan.threads * plan.cluster
    if problem.rows * threads <= target.multiprocessors * 256:
        return plan.vectors / 100 + plan.cluster / 10
    waste = plan.vectors * threads / problem.vectors
    return waste + _HANDICAPS[plan.vectors] + plan.threads / 2000 + plan.cluster / 10


@lru_cache(maxsize=4096)
def choose_rows(problem: Rows, target: Target) -> RowPlan:
    """The plan that should be fastest."""
    return min(row_plans(problem, target), key=lambda plan: _cost(plan, problem, target))
