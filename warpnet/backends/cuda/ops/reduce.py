"""Lowers `Reduce` and `Cumsum`. An axis too long for the blocks that it would get is cut into parts."""

from warpnet.backends.cuda.interface.common import Dtype
from warpnet.backends.cuda.interface.tensors import REDUCE_THREADS, SCAN_STEPS, AlongParams
from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.views import filled
from warpnet.backends.cuda.target import ceil_div, round_up
from warpnet.core import dtypes
from warpnet.core.ops import Cumsum, Reduce
from warpnet.core.tensor import Tensor

_LOADS = 8  # that a thread should have at least, to repay the merging of its result
_MOST_ACROSS = 32  # threads side by side, if the rest have steps to share
_SCAN_TURNS = 4  # fewer threads on an axis pass fewer barriers
_MOST_SPAN = 1 << 30


@lowers(Reduce)
def _reduce(lowering: Lowering, op: Reduce, out: Tensor) -> None:
    x, places, argmax, length = op.x, None, op.mode == "argmax", op.x.shape[1]
    if not length:
        return lowering.emit(filled(out, float("nan") if op.mode == "mean" else 0))
    kernel = "reduce_sum" if op.mode == "mean" else f"reduce_{op.mode}"
    params = _reduction(x, _cut(lowering, x))
    if params.parts > 1:
        params.places = places = scratch(x, (params.outer, params.parts, params.inner), "int32") if argmax else None
        x = _reduce_parts(lowering, kernel, x, params)
        params = _reduction(x, x.shape[1])
    params.divisor = length if op.mode == "mean" else 1
    params.out, params.places, params.earlier_places = (None, out, places) if argmax else (out, None, None)
    params.out_dtype = Dtype[out.dtype]
    lowering.emit(Launch(f"{kernel}.{x.dtype}", params))


@lowers(Cumsum)
def _cumsum(lowering: Lowering, op: Cumsum, out: Tensor) -> None:
    span = _cut(lowering, op.x)
    params = _along(op.x, span, op.x.shape[2], ceil_div(span, SCAN_STEPS * _SCAN_TURNS))
    if params.parts > 1:
        params.totals = lowering.compute(Cumsum(_reduce_parts(lowering, "reduce_sum", op.x, _reduction(op.x, span))))
    params.out = out
    lowering.emit(Launch(f"scan.{out.dtype}", params))


def _reduce_parts(lowering: Lowering, kernel: str, x: Tensor, params: AlongParams) -> Tensor:
    out = scratch(x, (params.outer, params.parts, params.inner), "int32" if x.dtype == "int32" else "float32")
    params.out, params.out_dtype = out, Dtype[out.dtype]
    lowering.emit(Launch(f"{kernel}.{x.dtype}", params))
    return out


def _cut(lowering: Lowering, x: Tensor) -> int:
    """The steps in each part."""
    whole = _reduction(x, x.shape[1])
    wanted = (4 if whole.inner == 1 else 3) * lowering.target.multiprocessors  # the blocks that run at once
    columns, steps = _per_load(x)
    rows_in_block = REDUCE_THREADS // (whole.across * whole.along)
    blocks = ceil_div(whole.outer, rows_in_block) * ceil_div(whole.inner, whole.across * columns)
    unit = whole.along * steps * _LOADS
    if 2 * blocks > wanted or whole.length <= 4 * unit:
        return min(whole.length, _MOST_SPAN)
    return min(round_up(ceil_div(whole.length, wanted // blocks), unit), _MOST_SPAN)


def _per_load(x: Tensor) -> tuple[int, int]:
    """The columns and the steps in a thread's 16 bytes."""
    size = 16 // dtypes.NUMPY[x.dtype].itemsize
    return (1, size) if x.shape[2] == 1 else (size, 1)


def _reduction(x: Tensor, span: int) -> AlongParams:
    columns, steps = _per_load(x)
    loads = ceil_div(span, steps)
    # Two threads read a whole sector of a short row between them.
    return _along(x, span, ceil_div(x.shape[2], columns), max(ceil_div(loads, _LOADS), min(loads, 2 * (steps > 1))))


def _along(x: Tensor, span: int, across: int, along: int) -> AlongParams:
    """`across` and `along` are the threads that each axis could use."""
    (outer, length, inner), across, along = x.shape, *(1 << (each - 1).bit_length() for each in (across, along))
    along = min(along, REDUCE_THREADS // min(across, _MOST_ACROSS))
    return AlongParams(
        x=x,
        out=None,
        outer=outer,
        length=length,
        inner=inner,
        span=span,
        parts=ceil_div(length, span),
        across=min(across, REDUCE_THREADS // along),
        along=along,
        out_dtype=Dtype[x.dtype],
    )
