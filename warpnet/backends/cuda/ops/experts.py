"""Lowers `Experts`: the router's logits, the sorting of slots, two projections, and the sum of each row's results.

A pass of one row has only the logits and the projections, which then choose and add for themselves.
"""

from dataclasses import replace
from typing import NamedTuple

from warpnet.backends.cuda.interface import experts
from warpnet.backends.cuda.interface.common import Activation, NormKind
from warpnet.backends.cuda.interface.experts import (
    AddendParams,
    ChoiceParams,
    ExpertParams,
    MixParams,
    RouteParams,
    RouterParams,
)
from warpnet.backends.cuda.interface.project import NORM_THREADS, ProjectParams
from warpnet.backends.cuda.interface.tiles import (
    BAND_ROWS,
    CODECS,
    HEADER_BYTES,
    TILE_COLUMNS,
    WHOLE_BAND_SHIFT,
    Lookahead,
    TileFormat,
)
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops import expert_plans
from warpnet.backends.cuda.ops.expert_plans import ROW_BYTES, Mixing, MixingPlan, Schedule
from warpnet.backends.cuda.ops.linear import fp8, project, quantized
from warpnet.core.operands import Matrix, Quantized
from warpnet.core.ops.experts import Clamp, Experts
from warpnet.core.tensor import Tensor
from warpnet.formats import mxfp4
from warpnet.formats.fp8 import Fp8

_MOST_ROUTER_ROWS = 16  # beyond which a norm and a GEMM are faster than the router's own kernel
_FP8_SPAN_SHIFTS = {64: 0, 128: 1, 0: WHOLE_BAND_SHIFT}  # by the columns that share a scale


class _Stack(NamedTuple):
    """A stack of experts as a kernel reads it."""

    data: Tensor
    reader: str = "plain"
    format: TileFormat = TileFormat(tile_bytes=BAND_ROWS * ROW_BYTES)

    @property
    def weight_bytes(self) -> int:
        return self.format.header_bytes + self.format.tile_bytes


class _Sorted(NamedTuple):
    """What the routing kernel writes; see `RouteParams`."""

    shares: Tensor
    places: Tensor
    sources: Tensor
    tiles: Tensor


@lowers(Experts)
def _experts(lowering: Lowering, op: Experts, out: Tensor) -> None:
    (rows, width), router, dtype = op.x.shape, op.router, op.up.dtype
    tiled = dtype != "float32" and width % TILE_COLUMNS == op.inner % TILE_COLUMNS == 0
    stacks = [_stack(lowering, matrix, tiled) for matrix in (op.up, op.down)]
    readers = tuple(stack.reader for stack in stacks) if tiled and all(is_aligned(s.data) for s in stacks) else ()
    sizes = tuple(stack.weight_bytes for stack in stacks)
    problem = Mixing(rows, router.experts, router.active, width, op.inner, readers, sizes)
    plan = expert_plans.choose_mixing(problem, lowering.target)
    if plan.kernel == "simt":
        stacks = [
            stack if stack.reader == "plain" else _stack(lowering, matrix, tiled=False)
            for stack, matrix in zip(stacks, (op.up, op.down), strict=True)
        ]

    x, logits = _normed_and_logits(lowering, op)
    choice = ChoiceParams(
        logits=logits,
        scales=router.scales,
        experts=router.experts,
        active=router.active,
        renormalize=router.renormalize,
        gates_shared=router.gates_shared,
    )
    order = _sort(lowering, op, choice, plan.tile_rows) if plan.tile_rows > 1 else None
    hidden, addends = scratch(x, (rows * router.active, op.inner)), AddendParams(residual=op.residual, shared=op.shared)
    results = scratch(out, (rows * router.active, width)) if order else out
    up = ExpertParams(x=x, weight=None, bias=op.up_bias, out=hidden, n=op.inner, k=width, gated=True, choice=choice)
    down = replace(up, x=hidden, bias=op.down_bias, out=results, n=width, k=op.inner, gated=False)
    down.overlap = replace(up.overlap)
    if isinstance(op.activation, Clamp):
        up.limit, up.alpha = op.activation
    else:
        up.activation = Activation[op.activation]
    if order:
        up.sources = order.sources
        for params in up, down:
            params.tiles, params.tile_count = order.tiles, order.tiles.shape[0]
    else:
        down.addends = addends
        if plan.ahead:
            data = stacks[1].data
            pitch, pieces = data.nbytes // data.shape[0], data.shape[0] // router.experts
            up.ahead = Lookahead(
                first=data, pieces=pieces, pitch=pitch, bytes=min(plan.ahead // pieces // router.active, pitch)
            )
            up.prefetch_first = plan.prefetch_first
    evict_first = rows * router.active <= router.experts * plan.tile_rows  # most experts are then read only once
    for params, stack, schedule in zip((up, down), stacks, (plan.up, plan.down), strict=True):
        params.evict_first = evict_first
        early = [] if params.gated else [order.tiles] if order else present(logits, op.shared, op.residual)
        lowering.emit(_projection(lowering, params, stack, plan, schedule, dtype, early, present(router.scales)))
    if order:
        mix = MixParams(
            results=results,
            places=order.places,
            shares=order.shares,
            choice=choice,
            addends=addends,
            out=out,
            rows=rows,
            width=width,
        )
        lowering.emit(Launch("experts_mix", mix, reads_early=[order.places, order.shares]))


def _stack(lowering: Lowering, matrix: Matrix, tiled: bool) -> _Stack:
    """A format that no kernel reads is dequantised whole."""
    if not isinstance(matrix, Quantized):
        return _Stack(matrix)
    format = matrix.format
    if tiled and isinstance(format, mxfp4.Mxfp4):
        return _Stack(matrix.data, "mxfp4", TileFormat(header_bytes=mxfp4.HEADER_BYTES, tile_bytes=mxfp4.CODE_BYTES))
    if tiled and isinstance(format, Fp8) and format.group in _FP8_SPAN_SHIFTS:
        sizes = TileFormat(header_bytes=4 * BAND_ROWS, tile_bytes=BAND_ROWS * TILE_COLUMNS)
        return _Stack(matrix.data, "fp8", replace(sizes, span_shift=_FP8_SPAN_SHIFTS[format.group]))
    if tiled and not isinstance(format, Fp8):
        return _Stack(matrix.data, "integer", tile_format(format))
    return _Stack((fp8 if isinstance(format, Fp8) else quantized).dequantize(lowering, matrix))


def tile_format(format):
    codec = next(c.number for c in CODECS if c.kernel == f"own_{format.bits}")
    return TileFormat(
        codec=codec,
        span_shift=0 if format.bits == 4 else WHOLE_BAND_SHIFT,
        header_bytes=HEADER_BYTES,
        tile_bytes=128 * format.bits,
    )


def _normed_and_logits(lowering: Lowering, op: Experts) -> tuple[Tensor, Tensor]:
    (rows, width), router, norm, dtype = op.x.shape, op.router, op.pre_norm, op.up.dtype
    fits = rows <= _MOST_ROUTER_ROWS and width <= experts.ROUTER_MAX_WIDTH and width % 8 == 0 and dtype != "float32"
    if router.norm or not fits or not all(map(is_aligned, (op.x, router.weight, *norm.vectors))):
        x = project.pre_norm(lowering, op.x, norm, dtype)
        return x, lowering.compute(op.logits if router.norm else replace(op.logits, x=x, pre_norm=None))
    x, logits = scratch(op.x, op.x.shape, dtype), scratch(op.x, (rows, router.weight.shape[0]))
    params = ProjectParams(
        x=op.x,
        weight=router.weight,
        bias=router.bias,
        out=logits,
        m=rows,
        n=logits.shape[1],
        k=width,
        norm=NormKind[norm.kind],
        eps=float(norm.eps),
        gain=norm.weight,
        shift=norm.bias,
        row_threads=NORM_THREADS,
    )
    constants = [*present(router.weight, router.bias), *norm.vectors]
    lowering.emit(Launch(f"experts_router.{dtype}", RouterParams(projection=params, normed=x), prefetches=constants))
    return x, logits


def _sort(lowering: Lowering, op: Experts, choice: ChoiceParams, tile_rows: int) -> _Sorted:
    rows, slots = op.x.shape[0], op.x.shape[0] * choice.active
    tile_count = (slots + min(choice.experts, slots) * (tile_rows - 1)) // tile_rows
    ids, places, sources = (scratch(op.x, (slots,), "int32") for _ in range(3))
    order = _Sorted(scratch(op.x, (slots,)), places, sources, scratch(op.x, (tile_count, 4), "int32"))
    params = RouteParams(choice=choice, rows=rows, chooses=True, sorts=False, ids=ids, shares=order.shares)
    if padding := op.padding:
        params.table, params.lengths = padding.sequences.table, padding.lengths
        params.rows_each = max(rows // padding.sequences.count, 1)
    if rows > 2 * experts.ROUTE_WARPS:  # too many for the one block that sorts
        lowering.emit(Launch("experts_route", params))
        params = replace(params, chooses=False)
    tables = {"places": places, "sources": sources, "tiles": order.tiles}
    lowering.emit(
        Launch("experts_route", replace(params, sorts=True, tile_count=tile_count, tile_rows=tile_rows, **tables))
    )
    return order


def _projection(
    lowering: Lowering,
    params: ExpertParams,
    stack: _Stack,
    plan: MixingPlan,
    schedule: Schedule,
    dtype: str,
    routing: list[Tensor],
    scales: list[Tensor],
) -> Launch:
    params.weight, params.format, params.weight_bytes = stack.data, stack.format, stack.weight_bytes
    params.band_bytes = stack.data.shape[1]
    params.bands, params.split, params.stages, params.chunk = schedule
    params.x_bytes, params.blocks = plan.tile_rows * ROW_BYTES, lowering.target.multiprocessors
    kernel = f"experts_{plan.kernel}" + (f"_{stack.reader}" if plan.kernel in ("gathered", "grouped") else "")
    constants = [stack.data, *scales, *([params.bias] if isinstance(params.bias, Tensor) else [])]
    return Launch(f"{kernel}.{dtype}", params, reads_early=routing, prefetches=constants)
