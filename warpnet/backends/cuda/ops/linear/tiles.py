"""What the kernels must know of a matrix of integer codes, and the launches that unpack it or suit x to it."""

from functools import lru_cache

from warpnet.backends.cuda.interface.common import Dtype
from warpnet.backends.cuda.interface.tiles import (
    BAND_ROWS,
    CODECS,
    HEADER_BYTES,
    TILE_COLUMNS,
    WHOLE_BAND_SHIFT,
    ReorderParams,
    TileFormat,
    UnpackParams,
)
from warpnet.backends.cuda.launch import Launch, is_aligned, scratch
from warpnet.backends.cuda.lowering import Lowering
from warpnet.core.operands import Quantized, WeightFormat
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError
from warpnet.formats.banded import Banded
from warpnet.formats.tiled import Tiled

_CODECS = {codec.kernel: codec.number for codec in CODECS}


def is_tiled(format: WeightFormat) -> bool:
    """Whether `tile_format` describes it."""
    return isinstance(format, Banded | Tiled)


@lru_cache(maxsize=1024)
def tile_format(format: WeightFormat) -> TileFormat:
    """The layout of int4, int8 or another program's codes."""
    if isinstance(format, Banded):
        return TileFormat(
            codec=_CODECS[f"own_{format.bits}"],
            span_shift=0 if format.groups(2) == 2 else WHOLE_BAND_SHIFT,
            header_bytes=HEADER_BYTES,
            tile_bytes=BAND_ROWS * TILE_COLUMNS * format.bits // 8,
        )
    assert isinstance(format, Tiled)
    return TileFormat(
        codec=_CODECS[f"{format.factors}_{format.bits}"],
        floats=Dtype[format.source.floats],
        span_shift=format.span.bit_length() - 1 if format.span else WHOLE_BAND_SHIFT,
        header_bytes=format.header_bytes,
        half_stride=format.half_stride,
        tile_bytes=format.tile_bytes,
        step_bytes=format.step_bytes,
        step_shift=8 * format.only_scale_steps,
        centre=format.centre,
    )


def unpack(lowering: Lowering, matrix: Quantized, out: Tensor, ids: Tensor | None = None) -> None:
    """Emit the launches that write all of a matrix's values, or in float32 the rows that `ids` name."""
    if not is_aligned(matrix.data):
        raise InputError("the data of a quantised matrix must start on 16 bytes")
    columns, format = matrix.shape[1], tile_format(matrix.format)
    values = out if matrix.order is None else scratch(out, out.shape)
    params = UnpackParams(
        source=matrix.data, out=values, rows=out.size // columns, columns=columns, ids=ids, format=format
    )
    lowering.emit(Launch(f"unpack.{matrix.dtype}", params))
    if matrix.order is not None:
        _reorder(lowering, values, matrix.order.rows(1, 2), out)


def in_order_of(lowering: Lowering, x: Tensor, matrix: Quantized) -> Tensor:
    """x with its columns in the order in which the matrix holds its own."""
    if matrix.order is None:
        return x
    _reorder(lowering, x, matrix.order.rows(0, 1), out := scratch(x, x.shape))
    return out


def _reorder(lowering: Lowering, x: Tensor, order: Tensor, out: Tensor) -> None:
    params = ReorderParams(source=x, order=order, out=out, rows=x.size // order.size, columns=order.size)
    lowering.emit(Launch(f"reorder.{x.dtype}", params, prefetches=[order]))
