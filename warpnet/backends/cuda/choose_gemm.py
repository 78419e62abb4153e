"""Picks the GEMM plan that should be fastest. Nothing is timed on a user's machine."""

from functools import lru_cache

from warpnet.backends.cuda.gemm_cost import costs
from warpnet.backends.cuda.gemm_plans import Gemm, GemmPlan, ceil_div, gemm_plans
from warpnet.backends.cuda.settings import Target


def _portable_cost(plan: GemmPlan, problem: Gemm, sms: int) -> float:
    """Only a rank: matrix-vector kernels first, then by the waves of tiles."""
    if plan.family.startswith("gemv"):
        # Four warps a block are best when there are blocks enough to keep every SM loading.
        return -((plan.family == "gemv_4") == (problem.n > 256 * sms))
    if plan.family == "gemm_simt":
        return 1
    tiles = problem.batch * ceil_div(problem.m, plan.tile_m) * ceil_div(problem.n << problem.gated, plan.tile_n)
    return ceil_div(tiles, sms) * (2.2 if plan.tile_m == 128 else 1)


@lru_cache(maxsize=4096)
def choose_gemm(problem: Gemm, target: Target) -> GemmPlan:
    """The plan with the lowest predicted cost."""
    plans, sms = gemm_plans(problem, target), target.multiprocessors
    hopper = [plan for plan in plans if plan.blocks]
    # In a graph a Hopper kernel fetches more of its weight early, which outweighs a matrix-vector kernel's quick start.
    if hopper and (problem.in_graph or not any(plan.family.startswith("gemv") for plan in plans)):
        return hopper[costs(hopper, problem, target).argmin()]
    return min((plan for plan in plans if not plan.blocks), key=lambda plan: _portable_cost(plan, problem, sms))
