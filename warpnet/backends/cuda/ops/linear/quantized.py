"""The kernels of csrc/quantized/ that quantise and dequantise."""

from warpnet.backends.cuda.interface.project import QuantizeParams
from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.linear import tiles
from warpnet.core.operands import Quantized
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor


@lowers(Quantize)
def _quantize(lowering: Lowering, op: Quantize, out: Tensor) -> None:
    rows, columns = op.weight.shape
    params = QuantizeParams(source=op.weight, out=out, rows=rows, columns=columns, importance=op.importance)
    lowering.emit(Launch(f"quantize_{op.format.name}.{op.weight.dtype}", params))


def dequantize(lowering: Lowering, matrix: Quantized) -> Tensor:
    """Emit the launch that writes all of a matrix's values, and return them."""
    values = scratch(matrix.data, matrix.shape, matrix.dtype)
    if tiles.is_tiled(matrix.format):
        tiles.unpack(lowering, matrix, values)
    else:
        params = QuantizeParams(source=matrix.data, out=values, rows=matrix.shape[0], columns=matrix.shape[1])
        lowering.emit(Launch(f"dequantize_{matrix.format.name}.{matrix.dtype}", params))
    return values


def lookup(lowering: Lowering, table: Quantized, ids: Tensor, out: Tensor) -> None:
    """Emit the launch that writes some rows of a table in float32."""
    tiles.unpack(lowering, table, out, ids)
