"""Products with a matrix of integer codes, by the kernels that read it packed.

`python -m tuning.sweep_quantized` times the schedules that the choices here rest on.
"""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from warpnet.backends.cuda.interface import project
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES
from warpnet.backends.cuda.interface.project import NORM_WARPS, PROJECT_MAX_ROWS, ProjectLayout
from warpnet.backends.cuda.interface.tiles import BAND_ROWS, TILE_COLUMNS
from warpnet.backends.cuda.launch import is_aligned
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.linear.project import (
    Projection,
    ProjectPlan,
    after_its_norm,
    emit_projection,
    kernel_for,
    norm_is_aligned,
    with_ring,
)
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear
from warpnet.core.tensor import Tensor

# Up to this many rows, a quantised projection for each slice of 16 moves fewer bytes than dequantising for a GEMM.
_MOST_SLICED_ROWS = 4 * PROJECT_MAX_ROWS
# A larger LM head is sliced for any number of rows: dequantised, it would take much of the memory that was saved.
_MOST_DEQUANTIZED_HEAD_WEIGHTS = 1 << 28
_ROUND = NORM_WARPS * TILE_COLUMNS  # the columns that give each warp a tile
_STAGE_BYTES = 20 << 10


def layout(problem: Projection, plan: ProjectPlan) -> ProjectLayout:
    """The shared memory of a block. With a norm x lies there whole; without, each warp has slots for a few tiles."""
    assert problem.format
    x = project.SUMS_OFFSET + NORM_WARPS * problem.m * BAND_ROWS * 4
    x_pitch = 2 * problem.k + 64  # a quarter of a warp reads 64 bytes from each of two rows, in different banks
    slots = project.X_SLOTS_FEW_ROWS if problem.m <= 8 else project.X_SLOTS_MANY_ROWS
    ring = round_up(x + problem.m * (x_pitch if problem.normed else slots * 2 * _ROUND), 128)
    band_pitch = round_up(problem.format.data_shape((BAND_ROWS, plan.chunk))[1], 128)
    stage_bytes = band_pitch * (plan.tile_columns // BAND_ROWS) * problem.rows_each
    return ProjectLayout(
        x=x,
        x_pitch=x_pitch,
        ring=ring,
        weight_pitch=band_pitch,
        stage_bytes=stage_bytes,
        bytes=ring + plan.stages * stage_bytes,
    )


def schedule(
    problem: Projection, target: Target, bands: int, stage_bytes: int, blocks: int, most_bytes: int | None = None
) -> ProjectPlan | None:
    """The plan with even shares and passes of at most these sizes, and the deepest ring that is of use and fits."""
    if not problem.format or problem.k % TILE_COLUMNS or (problem.gated and problem.n % BAND_ROWS):
        return None
    kernels = tuple(each for each in project.BANDED_PROJECTIONS if each.format == problem.format.name)
    if not kernels or not (kernel := kernel_for(problem, target, kernels)):
        return None
    units = ceil_div(problem.n, BAND_ROWS)
    share = ceil_div(units, blocks)
    passes = ceil_div(share, bands // problem.rows_each)
    plan = ProjectPlan(*kernel, ceil_div(units, share), BAND_ROWS * ceil_div(share, passes), _ROUND, 0)
    most_rounds = max(stage_bytes // layout(problem, plan).stage_bytes, 1)
    chunks = ceil_div(problem.k, most_rounds * _ROUND)
    plan = plan._replace(chunk=round_up(ceil_div(problem.k, chunks), _ROUND))
    return with_ring(partial(layout, problem), plan, passes * chunks, most_bytes or target.shared_budget)


def quantized_plans(problem: Projection, target: Target) -> list[ProjectPlan]:
    """A spread of plans that give the right answer."""
    sms, budgets = target.multiprocessors, (None, 2 * HALF_SHARED_BYTES) if target.hopper else (None,)
    options = product((4, 2), (10 << 10, _STAGE_BYTES, 40 << 10), (sms, 2 * sms), budgets)
    return list(dict.fromkeys(filter(None, (schedule(problem, target, *option) for option in options))))


@lru_cache(maxsize=4096)
def choose_quantized(problem: Projection, target: Target) -> ProjectPlan | None:
    """The plan that should be fastest, or None if no kernel takes the problem.

    Dequantising needs more warps than one block has, so two blocks share an SM. A long, narrow weight has too few
    columns for that, and takes one block with a ring as deep as the SM allows.
    """
    assert problem.format
    sms = target.multiprocessors
    if target.hopper and problem.k > 2 * problem.n:
        return schedule(problem, target, 4, 2 * _STAGE_BYTES, sms, 2 * HALF_SHARED_BYTES)
    return schedule(problem, target, 4 if problem.format.bits_per_weight < 6 else 2, _STAGE_BYTES, 2 * sms)


def multiply(lowering: Lowering, op: Linear, weight: Quantized, out: Tensor) -> Linear | None:
    """Emit `op`, or else return what is left of it for the weight's unpacked values."""
    (m, n), target = out.shape, lowering.target
    problem = Projection(m, n, weight.shape[1], op.gated, format=weight.format)
    large_head = op.pre_norm and out.dtype == "float32" and n * problem.k > _MOST_DEQUANTIZED_HEAD_WEIGHTS
    if weight.dtype != "float32" and (m <= _MOST_SLICED_ROWS or large_head) and is_aligned(weight.data):
        if op.pre_norm:
            normed = problem._replace(normed=True)
            if norm_is_aligned(op) and (plan := choose_quantized(normed, target)):
                emit_projection(lowering, op, out, plan, layout(normed, plan))
                return None
            op = after_its_norm(lowering, op)
        spans = [(start, min(start + PROJECT_MAX_ROWS, m)) for start in range(0, m, PROJECT_MAX_ROWS)]
        slices = [problem._replace(m=stop - start) for start, stop in spans]
        plans = [plan for part in slices if (plan := choose_quantized(part, target))]
        if len(plans) == len(slices) and is_aligned(op.x):
            for span, part, plan in zip(spans, slices, plans, strict=True):
                residual = None if op.residual is None else op.residual.rows(*span)
                sliced = replace(op, x=op.x.rows(*span), residual=residual)
                emit_projection(lowering, sliced, out.rows(*span), plan, layout(part, plan))
            return None
    return op
