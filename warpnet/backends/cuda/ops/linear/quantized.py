"""The kernels of csrc/quantized/ that quantise and dequantise."""

from warpnet.backends.cuda.interface.project import QuantizeParams
from warpnet.backends.cuda.launch import Launch, is_aligned, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.core.operands import Quantized
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError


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
