"""Products with a matrix of integer codes, by the kernels that read it packed.

`python -m tuning.sweep_quantized` times the schedules that the choices here rest on.
"""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from warpnet.backends.cuda.interface import project
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES
from warpnet.backends.cuda.interface.project import NORM_THREADS, NORM_WARPS, ProjectLayout, ProjectParams
from warpnet.backends.cuda.interface.tiles import BAND_ROWS, TILE_COLUMNS, Lookahead, TiledGemmParams
from warpnet.backends.cuda.launch import is_aligned, is_constant
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.linear import tiled_gemm, tiles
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
from warpnet.formats.banded import Banded
from warpnet.formats.tiled import Tiled

# Beyond so many rows, on Hopper and elsewhere, unpacking the weight once for the usual GEMM is faster. Hopper's limit
# is halved for codes of 6 bits or more, which cost more to multiply.
_MOST_PACKED_ROWS, _MOST_PORTABLE_ROWS = 3072, 256
# A larger LM head is read packed for any number of rows: unpacked, it would take much of the memory that was saved.
_MOST_DEQUANTIZED_HEAD_WEIGHTS = 1 << 28
_AHEAD_BYTES = 8 << 20  # of a weight, that the product before it fetches into L2
_MOST_AHEAD_ROWS = 128
RESIDENT = "project_integers_resident"
_ROUND = NORM_WARPS * TILE_COLUMNS  # the columns that give each warp a tile
_STAGE_BYTES = 20 << 10


def layout(problem: Projection, plan: ProjectPlan) -> ProjectLayout:
    """The shared memory of a block. It has either all of x, or slots for a few of its tiles for each warp."""
    assert problem.format
    if plan.kernel == RESIDENT:
        x = project.SUMS_OFFSET + NORM_WARPS * problem.m * plan.tile_columns * problem.rows_each * 4
        # A warp reads four tiles at once, and drops those past the last. Such reads of x must not reach the ring.
        read = round_up(problem.k, 4 * TILE_COLUMNS)
        x_pitch = 2 * problem.k + 64  # a quarter of a warp reads 64 bytes from each of two rows, in different banks
        ring = round_up(x + problem.m * x_pitch + 2 * (read - problem.k), 128)
        stage_bytes = round_up(problem.format.data_shape((BAND_ROWS, min(plan.chunk, read)))[1], 128)
        return ProjectLayout(
            x=x, x_pitch=x_pitch, ring=ring, stage_bytes=stage_bytes, bytes=ring + plan.stages * stage_bytes
        )
    x = project.SUMS_OFFSET + NORM_WARPS * problem.m * BAND_ROWS * 4
    slots = project.X_SLOTS_FEW_ROWS if problem.m <= 8 else project.X_SLOTS_MANY_ROWS
    ring = round_up(x + problem.m * slots * 2 * _ROUND, 128)
    band_pitch = round_up(problem.format.data_shape((BAND_ROWS, plan.chunk))[1], 128)
    stage_bytes = band_pitch * (plan.tile_columns // BAND_ROWS) * problem.rows_each
    return ProjectLayout(
        x=x,
        ring=ring,
        weight_pitch=band_pitch,
        stage_bytes=stage_bytes,
        bytes=ring + plan.stages * stage_bytes,
    )


def schedule(
    problem: Projection, target: Target, bands: int, stage_bytes: int, blocks: int, most_bytes: int | None = None
) -> ProjectPlan | None:
    """The plan with even shares and passes of at most these sizes, and the deepest ring that is of use and fits."""
    if not problem.format or problem.normed or problem.k % TILE_COLUMNS or (problem.gated and problem.n % BAND_ROWS):
        return None
    own = isinstance(problem.format, Banded)
    kernels = tuple(
        each for each in project.BANDED_PROJECTIONS if each.format == (problem.format.name if own else "integers")
    )
    if problem.m > 8 * max(each.halves for each in kernels) or not (kernel := kernel_for(problem, target, kernels)):
        return None
    bands = min(bands, 4 if own else 2)
    units = ceil_div(problem.n, BAND_ROWS)
    share = ceil_div(units, blocks)
    passes = ceil_div(share, bands // problem.rows_each)
    plan = ProjectPlan(*kernel, ceil_div(units, share), BAND_ROWS * ceil_div(share, passes), _ROUND, 0)
    most_rounds = max(stage_bytes // layout(problem, plan).stage_bytes, 1)
    chunks = ceil_div(problem.k, most_rounds * _ROUND)
    plan = plan._replace(chunk=round_up(ceil_div(problem.k, chunks), _ROUND))
    return with_ring(partial(layout, problem), plan, passes * chunks, most_bytes or target.shared_budget)


def resident_plan(problem: Projection, target: Target, blocks: int, most_bytes: int) -> ProjectPlan | None:
    """The plan of the kernel that holds all of x, with the deepest ring that is of use and fits."""
    assert isinstance(problem.format, Banded | Tiled)
    if problem.m > 8 or problem.k % TILE_COLUMNS or (problem.gated and problem.n % BAND_ROWS):
        return None
    row_threads = NORM_THREADS >> (problem.m - 1).bit_length() if problem.normed else 0
    if problem.normed and problem.k > 32 * row_threads:
        return None
    units = ceil_div(problem.n, BAND_ROWS)
    share = ceil_div(units, blocks)
    pass_units = min(share, NORM_THREADS // (BAND_ROWS * problem.m * problem.rows_each))
    chunk = _ROUND * (2 if problem.format.bits == 8 else 4)
    plan = ProjectPlan(RESIDENT, row_threads, min(units, blocks), BAND_ROWS * pass_units, chunk, 0)
    loads = share * problem.rows_each * ceil_div(problem.k, chunk)
    return with_ring(partial(layout, problem), plan, loads, most_bytes)


def quantized_plans(problem: Projection, target: Target) -> list[ProjectPlan]:
    """A spread of plans that give the right answer."""
    sms, budgets = target.multiprocessors, (None, 2 * HALF_SHARED_BYTES) if target.hopper else (None,)
    options = product((4, 2), (10 << 10, _STAGE_BYTES, 40 << 10), (sms, 2 * sms), budgets)
    plans = [schedule(problem, target, *option) for option in options]
    plans += [resident_plan(problem, target, blocks, target.shared_budget) for blocks in (sms, 2 * sms)]
    return list(dict.fromkeys(filter(None, plans)))


@lru_cache(maxsize=4096)
def choose_quantized(problem: Projection, target: Target) -> ProjectPlan | None:
    """The plan that should be fastest, or None if no kernel takes the problem.

    Dequantising needs more warps than one block has, so two blocks share an SM. If x does not fit there, a long, narrow
    weight has too few columns for that, and takes one block with a ring as deep as the SM allows.
    """
    assert problem.format
    sms = target.multiprocessors
    if plan := resident_plan(problem, target, 2 * sms, target.shared_budget):
        return plan
    if target.hopper and problem.k > 2 * problem.n:
        return schedule(problem, target, 4, 2 * _STAGE_BYTES, sms, 2 * HALF_SHARED_BYTES)
    return schedule(problem, target, 4 if problem.format.bits_per_weight < 6 else 2, _STAGE_BYTES, 2 * sms)


def multiply(lowering: Lowering, op: Linear, weight: Quantized, out: Tensor) -> Linear | None:
    """Emit `op`, or else return what is left of it for the weight's unpacked values."""
    (m, n), k, target = out.shape, weight.shape[1], lowering.target
    problem = Projection(m, n, k, op.gated, format=weight.format)
    large_head = op.pre_norm and out.dtype == "float32" and n * k > _MOST_DEQUANTIZED_HEAD_WEIGHTS
    few = m <= (
        _MOST_PACKED_ROWS // (1 if weight.format.bits_per_weight < 6 else 2) if target.hopper else _MOST_PORTABLE_ROWS
    )
    ragged = (
        k % 8 or (op.gated and n % BAND_ROWS) or not is_aligned(weight.data) or not (op.pre_norm or is_aligned(op.x))
    )
    narrow_residual = op.residual is not None and out.dtype != "float32"
    if (
        not tiles.is_tiled(weight.format)
        or weight.dtype == "float32"
        or ragged
        or narrow_residual
        or not (few or large_head)
    ):
        return op
    normed = problem._replace(normed=True)
    if norm_is_aligned(op) and weight.order is None and (plan := choose_quantized(normed, target)):
        problem = normed
    else:
        op = after_its_norm(lowering, op) if op.pre_norm else op
        op, plan = replace(op, x=tiles.in_order_of(lowering, op.x, weight)), choose_quantized(problem, target)
    if m <= _MOST_AHEAD_ROWS and target.hopper and is_constant(weight.data):
        _look_ahead(lowering, weight.data)
    if plan:
        emit_projection(lowering, op, out, plan, layout(problem, plan)).format = tiles.tile_format(weight.format)
    else:
        tiled_gemm.emit_tiled(lowering, op, weight, out, tiled_gemm.choose_tiled(problem, target))
    return None


def _look_ahead(lowering: Lowering, data: Tensor) -> None:
    """Have the product before this one, if it is near, fetch the start of each of these bands into L2."""
    bands, pitch = data.shape
    size = min(_AHEAD_BYTES // bands, pitch) // 128 * 128
    for launch in reversed(lowering.launches[-4:]):
        if isinstance(params := launch.params, ProjectParams | TiledGemmParams) and params.format.tile_bytes:
            if size and not launch.kernel.startswith(RESIDENT):  # which does not look ahead
                params.ahead = Lookahead(first=data, pieces=bands, pitch=pitch, bytes=size)
            return
