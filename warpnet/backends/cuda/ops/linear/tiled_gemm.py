"""The GEMMs that read a matrix of integer codes packed: csrc/hopper/gemm_tiled.cu and csrc/quantized/gemm.cu."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.interface import tiles
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES, HOPPER_SHARED_BYTES, Activation
from warpnet.backends.cuda.interface.tiles import BAND_ROWS, STAGED_PITCH, STAGED_ROWS, TILE_COLUMNS, TiledGemmParams
from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.linear.project import Projection
from warpnet.backends.cuda.ops.linear.tiles import tile_format
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear
from warpnet.core.tensor import Tensor

_ROW_BYTES = 2 * TILE_COLUMNS  # of x, in a stage
_MOST_SPLIT = 8
_SKEW = 16


class TiledPlan(NamedTuple):
    """A kernel, and the schedule fields of its params."""

    kernel: str
    tile_rows: int
    split: int
    band_pitch: int
    shared_bytes: int
    groups: int = 0
    workers: int = 0
    chunk: int = 0
    x_stages: int = 0
    weight_stages: int = 0
    staging: int = 0


def hopper_plan(
    problem: Projection, target: Target, rows: int, groups: int, split: int, chunk: int, most_bytes: int
) -> TiledPlan | None:
    """The plan with the deepest rings that are of use and fit."""
    assert problem.format
    kernel, across = tiles.TILED_GEMMS[(rows - 1) // 64], ceil_div(problem.k, TILE_COLUMNS)
    count = ceil_div(problem.m, rows) * ceil_div(problem.n * problem.rows_each, 64 * groups)
    resident = 2 if most_bytes <= HALF_SHARED_BYTES and rows <= 64 and groups <= 2 else 1
    room = resident * target.cluster_room[split] // split
    if groups > kernel.groups or split > ceil_div(across, chunk) or (split > 1 and count > room):
        return None
    workers = ceil_div(count, ceil_div(count, room))
    pitch = round_up(problem.format.data_shape((BAND_ROWS, chunk * TILE_COLUMNS))[1] - _SKEW, 128) + _SKEW
    staged = groups * STAGED_PITCH * (round_up(rows, STAGED_ROWS) if split > 1 else STAGED_ROWS)
    x_bytes, weight_bytes = rows * _ROW_BYTES, 4 * groups * pitch
    free = most_bytes - tiles.TILED_RING_OFFSET - (staged if workers < count else 0)
    # x comes from L2 and the weight from memory, so the weight's ring reaches further ahead, if x leaves it room.
    loads = ceil_div(ceil_div(across, chunk), split) * ceil_div(count, workers)
    x_stages = min(max(free // 3 // x_bytes, 4 if rows > 64 else 3), 8)
    weight_stages = min((free - x_stages * x_bytes) // weight_bytes, loads, tiles.TILED_MAX_STAGES)
    x_stages = min((free - weight_stages * weight_bytes) // x_bytes, loads * chunk + 1, tiles.TILED_MAX_STAGES)
    end = tiles.TILED_RING_OFFSET + x_stages * x_bytes + weight_stages * weight_bytes
    staging = end if workers < count else tiles.TILED_RING_OFFSET
    if weight_stages < min(loads, 2) or staging + staged > most_bytes:
        return None
    shared_bytes = max(end, staging + staged)
    return TiledPlan(
        kernel.kernel, rows, split, pitch, shared_bytes, groups, workers, chunk, x_stages, weight_stages, staging
    )


def _heights(m: int) -> Iterator[int]:
    """The heights that cut x evenly into a few tiles more than it needs."""
    fewest = ceil_div(m, 256)
    return iter({round_up(ceil_div(m, down), 16) for down in range(fewest, 2 * fewest + 3)})


def tiled_plans(problem: Projection, target: Target) -> list[TiledPlan]:
    """Plans that give the right answer."""
    assert problem.format
    if target.hopper:
        budgets = (HOPPER_SHARED_BYTES, HALF_SHARED_BYTES) if problem.m <= 128 else (HOPPER_SHARED_BYTES,)
        options = product(sorted(_heights(problem.m)), (1, 2, 3, 4), range(1, _MOST_SPLIT + 1), (4, 2), budgets)
        return list(dict.fromkeys(filter(None, (hopper_plan(problem, target, *option) for option in options))))
    rows = round_up(ceil_div(problem.m, ceil_div(problem.m, tiles.MMA_ROWS)), 16)
    pitch = problem.format.data_shape((BAND_ROWS, TILE_COLUMNS))[1]
    shared_bytes = tiles.MMA_STAGES * (rows * _ROW_BYTES + tiles.MMA_BANDS * pitch)
    splits = range(1, min(ceil_div(problem.k, 4 * TILE_COLUMNS), _MOST_SPLIT) + 1)
    return [TiledPlan("tiled_mma", rows, split, pitch, shared_bytes) for split in splits]


def predicted(problem: Projection, target: Target, plan: TiledPlan) -> float:
    """A time that ranks the plans. On Hopper it is in nanoseconds, fitted to `tuning.sweep_quantized`'s timings."""
    assert problem.format
    slices = ceil_div(ceil_div(problem.k, TILE_COLUMNS), plan.split)
    count = ceil_div(problem.m, plan.tile_rows) * ceil_div(problem.n * problem.rows_each, 64 * (plan.groups or 2))
    if not target.hopper:
        return ceil_div(count * plan.split, 2 * target.multiprocessors) * (slices + 4) + plan.split
    rows, turns = plan.tile_rows, ceil_div(count, plan.workers)
    groups = plan.groups * ceil_div(plan.workers * plan.split, target.cluster_room[plan.split])  # on the busiest SM
    unpacking = groups * (89 + 8 * (problem.format.bits_per_weight > 6) + 37 / plan.chunk)
    # The two smaller kernels unpack between their products, and too few warpgroups cannot cover for each other.
    waiting = max(100 - 0.8 * rows * (groups - 1), 0) if rows <= 128 else 0
    each_slice = max(unpacking + 1.46 * rows + waiting, 1.15 * rows * groups)
    exchange = (plan.split > 1) * (300 + 480 * plan.split)
    return turns * (round_up(slices, plan.chunk) * each_slice + 6.6 * rows * groups) + exchange


@lru_cache(maxsize=4096)
def choose_tiled(problem: Projection, target: Target) -> TiledPlan:
    """The plan that should be fastest."""
    return min(tiled_plans(problem, target), key=lambda plan: predicted(problem, target, plan))


def emit_tiled(lowering: Lowering, op: Linear, weight: Quantized, out: Tensor, plan: TiledPlan) -> None:
    """`op`, which has no norm, as one launch on Hopper and as two elsewhere."""
    (m, n), k = out.shape, weight.shape[1]
    params = TiledGemmParams(
        x=op.x,
        weight=weight.data,
        bias=op.bias,
        residual=op.residual,
        out=out,
        m=m,
        n=n,
        k=k,
        activation=Activation[op.activation or "none"],
        gated=op.gated,
        fp32_out=out.dtype == "float32",
        format=tile_format(weight.format),
        **{name: getattr(plan, name) for name in plan._fields[1:]},
    )
    if lowering.target.hopper:
        lowering.emit(Launch(f"{plan.kernel}.{weight.dtype}", params, prefetches=[weight.data]))
        return
    sums = scratch(out, (plan.split, m, round_up(weight.shape[0], BAND_ROWS)), "float32")
    products = replace(params, bias=None, residual=None, out=sums, n=sums.shape[2])
    lowering.emit(Launch(f"{plan.kernel}.{weight.dtype}", products))
    lowering.emit(
        Launch(f"finish_sums.{weight.dtype}", replace(params, x=sums, weight=None, overlap=replace(params.overlap)))
    )
