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
from warpnet.backends.cuda.interface.tiles import BAND_ROWS, TILE_COLUMNS, WHOLE_BAND_SHIFT, Lookahead, TileFormat
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops import expert_plans
from warpnet.backends.cuda.ops.expert_plans import ROW_BYTES, Mixing, MixingPlan, Schedule
from warpnet.backends.cuda.ops.linear import fp8, project, quantized, tiles
from warpnet.core.operands import Matrix, Quantized
from warpnet.core.ops.experts import Clamp, Experts, Router
from warpnet.core.tensor import Tensor
from warpnet.formats import mxfp4
from warpnet.formats.fp8 import Fp8

_MOST_ROUTER_ROWS = 16  # beyond which a norm and a GEMM are faster than the router's own kernel
_AHEAD_BYTES = 8 << 20  # of the second projection, which the first fetches: what memory gives between the two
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
    (rows, width), router = op.x.shape, op.router
    plan, stacks = _plan(lowering, op)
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
    slots, addends = rows * router.active, AddendParams(residual=op.residual, shared=op.shared)
    hidden, results = scratch(x, (slots, op.inner)), scratch(out, (slots, width)) if order else out

    def projection(stack: _Stack, schedule: Schedule, x: Tensor, bias: Tensor | None, out: Tensor) -> Launch:
        params = ExpertParams(
            x=x,
            tiles=order.tiles if order else None,
            tile_count=order.tiles.shape[0] if order else 0,
            weight=stack.data,
            bias=bias,
            out=out,
            n=out.shape[1],
            k=x.shape[1],
            choice=choice,
            format=stack.format,
            band_bytes=stack.data.shape[1],
            blocks=lowering.target.multiprocessors,
            weight_bytes=stack.weight_bytes,
            x_bytes=plan.tile_rows * ROW_BYTES,
            evict_first=slots <= router.experts * plan.tile_rows,  # most experts are then read only once
            **schedule._asdict(),
        )
        if out is hidden:
            _set_gate(params, op.activation)
            params.sources = order.sources if order else None
            params.ahead = Lookahead() if order else _start_of_each(stacks[1].data, router)
        elif not order:
            params.addends = addends
        known = [] if params.gated else [order.tiles] if order else present(logits, op.shared, op.residual)
        kernel = f"experts_{plan.kernel}" + (f"_{stack.reader}" if plan.kernel in ("gathered", "grouped") else "")
        return Launch(f"{kernel}.{x.dtype}", params, known, prefetches=present(stack.data, bias, router.scales))

    lowering.emit(projection(stacks[0], plan.up, x, op.up_bias, hidden))
    lowering.emit(projection(stacks[1], plan.down, hidden, op.down_bias, results))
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


def _plan(lowering: Lowering, op: Experts) -> tuple[MixingPlan, list[_Stack]]:
    """The plan, and the two stacks as its kernels read them."""
    (rows, width), matrices = op.x.shape, (op.up, op.down)
    stacks = [_as_stored(matrix) or _dequantized(lowering, matrix) for matrix in matrices]
    whole_tiles = op.up.dtype != "float32" and width % TILE_COLUMNS == op.inner % TILE_COLUMNS == 0
    suits = whole_tiles and all(is_aligned(stack.data) for stack in stacks)
    readers, sizes = tuple(stack.reader for stack in stacks if suits), tuple(stack.weight_bytes for stack in stacks)
    problem = Mixing(rows, op.router.experts, op.router.active, width, op.inner, readers, sizes)
    plan = expert_plans.choose_mixing(problem, lowering.target)
    for index, matrix in enumerate(matrices):
        if plan.kernel == "simt" and stacks[index].reader != "plain":
            stacks[index] = _dequantized(lowering, matrix)
    return plan, stacks


def _as_stored(matrix: Matrix) -> _Stack | None:
    """None if it has no reader."""
    if not isinstance(matrix, Quantized):
        return _Stack(matrix)
    format = matrix.format
    if isinstance(format, mxfp4.Mxfp4):
        return _Stack(matrix.data, "mxfp4", TileFormat(header_bytes=mxfp4.HEADER_BYTES, tile_bytes=mxfp4.CODE_BYTES))
    if isinstance(format, Fp8) and format.group in _FP8_SPAN_SHIFTS:
        sizes = TileFormat(header_bytes=4 * BAND_ROWS, tile_bytes=BAND_ROWS * TILE_COLUMNS)
        return _Stack(matrix.data, "fp8", replace(sizes, span_shift=_FP8_SPAN_SHIFTS[format.group]))
    if tiles.is_tiled(format) and matrix.order is None:
        return _Stack(matrix.data, "integer", tiles.tile_format(format))
    return None


def _dequantized(lowering: Lowering, matrix: Matrix) -> _Stack:
    assert isinstance(matrix, Quantized)
    return _Stack((fp8 if isinstance(matrix.format, Fp8) else quantized).dequantize(lowering, matrix))


def _set_gate(params: ExpertParams, activation: str | Clamp) -> None:
    params.gated = True
    if isinstance(activation, Clamp):
        params.limit, params.alpha = activation
    else:
        params.activation = Activation[activation]


def _start_of_each(stack: Tensor, router: Router) -> Lookahead:
    """The first bytes of each of an expert's rows or bands."""
    pitch, pieces = stack.nbytes // stack.shape[0], stack.shape[0] // router.experts
    return Lookahead(first=stack, pieces=pieces, pitch=pitch, bytes=min(_AHEAD_BYTES // pieces // router.active, pitch))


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
    params.sorts, params.tile_count, params.tile_rows = True, tile_count, tile_rows
    params.places, params.sources, params.tiles = places, sources, order.tiles
    lowering.emit(Launch("experts_route", params))
    return order
