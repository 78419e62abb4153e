"""Schedules the projection of a few rows by csrc/quantized/packed_project.cu."""

from functools import lru_cache, partial
from itertools import product

from warpnet.backends.cuda.choose_project import (
    MAX_ROWS,
    WARPS,
    Projection,
    ProjectPlan,
    fused_norm_plans,
    ring_stages,
    shared_budget,
)
from warpnet.backends.cuda.gemm_plans import HALF_SHARED_BYTES, ceil_div
from warpnet.backends.cuda.settings import Target
from warpnet.core.operands import BAND_ROWS, TILE_COLUMNS, packed_shape

_ROUND = WARPS * TILE_COLUMNS  # the columns that give each warp a tile
_STAGE_BYTES = 20 << 10


def shared_bytes(problem: Projection, tile_columns: int, chunk: int, stages: int) -> int:
    """`Layout` in csrc/quantized/packed_project.cu."""
    x_row = 2 * problem.k + 64 if problem.normed else WARPS * 128 * (6 if problem.m <= 8 else 3)
    before_ring = ceil_div(512 + problem.m * (WARPS * BAND_ROWS * 4 + x_row), 128) * 128
    band_pitch = ceil_div(packed_shape((1, chunk), problem.bits)[1], 128) * 128
    return before_ring + stages * band_pitch * (tile_columns // BAND_ROWS << problem.gated)


def _kernel(problem: Projection, target: Target) -> tuple[str, int] | None:
    """The kernel that can run `problem`, and the threads that share a row's norm."""
    if problem.m > MAX_ROWS or problem.k % TILE_COLUMNS or (problem.gated and problem.n % BAND_ROWS):
        return None
    family = f"packed_int{problem.bits}"
    if not problem.normed:
        return f"{family}_{8 if problem.m <= 8 else 16}", 0
    fitting = (plan for plan in fused_norm_plans(problem, target) if plan.vectors > 1)
    return next(((f"{family}_norm_{plan.vectors}", plan.threads) for plan in fitting), None)


def schedule(
    problem: Projection, target: Target, bands: int, stage_bytes: int, blocks: int, most_bytes: int | None = None
) -> ProjectPlan | None:
    """The plan with even shares and passes of at most these sizes, and the deepest ring that is of use and fits."""
    if not (kernel := _kernel(problem, target)):
        return None
    units = ceil_div(problem.n, BAND_ROWS)
    each = ceil_div(units, blocks)
    passes = ceil_div(each, bands >> problem.gated)
    columns = BAND_ROWS * ceil_div(each, passes)
    fixed = shared_bytes(problem, columns, _ROUND, 0)
    most_rounds = max(stage_bytes // (shared_bytes(problem, columns, _ROUND, 1) - fixed), 1)
    chunks = ceil_div(problem.k, most_rounds * _ROUND)
    chunk = _ROUND * ceil_div(problem.k, chunks * _ROUND)
    loads = passes * chunks
    stages = ring_stages(partial(shared_bytes, problem, columns, chunk), loads, most_bytes or shared_budget(target))
    return ProjectPlan(*kernel, ceil_div(units, each), columns, chunk, stages) if stages else None


def packed_plans(problem: Projection, target: Target) -> list[ProjectPlan]:
    """A spread of plans that give the right answer."""
    sms, budgets = target.multiprocessors, (None, 2 * HALF_SHARED_BYTES) if target.hopper else (None,)
    options = product((4, 2), (10 << 10, _STAGE_BYTES, 40 << 10), (sms, 2 * sms), budgets)
    return list(dict.fromkeys(filter(None, (schedule(problem, target, *option) for option in options))))


@lru_cache(maxsize=4096)
def choose_packed(problem: Projection, target: Target) -> ProjectPlan | None:
    """The plan that should be fastest, or None if no kernel takes the problem.

    Unpacking needs more warps than one block has, so two blocks share an SM. A long, narrow weight has too few
    columns for that, and takes one block with a ring as deep as the SM allows.
    """
    sms = target.multiprocessors
    if target.hopper and problem.k > 2 * problem.n:
        return schedule(problem, target, 4, 2 * _STAGE_BYTES, sms, 2 * HALF_SHARED_BYTES)
    return schedule(problem, target, 4 if problem.bits == 4 else 2, _STAGE_BYTES, 2 * sms)
