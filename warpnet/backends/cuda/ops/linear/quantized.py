"""The kernels of csrc/quantized/: projections of a few rows, quantising and dequantising.

`python -m tuning.sweep_quantized` times the schedules that the choices here rest on.
"""

from functools import lru_cache, partial
from itertools import product

from warpnet.backends.cuda.interface import project
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES
from warpnet.backends.cuda.interface.project import BAND_ROWS, NORM_WARPS, TILE_COLUMNS, ProjectLayout, QuantizeParams
from warpnet.backends.cuda.launch import Launch, is_aligned, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.linear.project import Projection, ProjectPlan, kernel_for, with_ring
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.operands import Quantized
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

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


@lowers(Quantize)
def _quantize(lowering: Lowering, op: Quantize, out: Tensor) -> None:
    rows, columns = op.weight.shape
    params = QuantizeParams(source=op.weight, out=out, rows=rows, columns=columns, importance=op.importance)
    lowering.emit(Launch(f"quantize_{op.format.name}.{op.weight.dtype}", params))


def dequantize(lowering: Lowering, matrix: Quantized) -> Tensor:
    """Emit the launch that writes all of a matrix's values, and return them."""
    values = scratch(matrix.data, matrix.shape, matrix.dtype)
    _read(lowering, "dequantize", matrix, values)
    return values


def lookup(lowering: Lowering, table: Quantized, ids: Tensor, out: Tensor) -> None:
    """Emit the launch that writes some rows of a table in float32."""
    _read(lowering, "lookup", table, out, ids)


def _read(lowering: Lowering, family: str, matrix: Quantized, out: Tensor, ids: Tensor | None = None) -> None:
    if not is_aligned(matrix.data):
        raise InputError("the data of a quantised matrix must start on 16 bytes")
    columns = matrix.shape[1]
    params = QuantizeParams(source=matrix.data, out=out, rows=out.size // columns, columns=columns, ids=ids)
    lowering.emit(Launch(f"{family}_{matrix.format.name}.{matrix.dtype}", params))
