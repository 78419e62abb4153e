"""Reads quantised matrices of any format a piece at a time, so that their values are never all held."""

from collections.abc import Iterator

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Quantized

_PIECE = 1 << 17  # weights decoded at a time, which stay in the L2 cache


def multiply(x: Array, data: Array, matrix: Quantized) -> Array:
    """`x @ matrix.T`."""
    form, (rows, columns) = matrix.format, matrix.shape
    out = np.empty((len(data) * form.block_rows, len(x)), np.float32)
    for piece in _pieces(len(data), matrix, _PIECE if len(x) < 64 else 8 * _PIECE):
        values = form.decode(data[piece], columns, matrix.dtype)
        np.matmul(values, x.T, out=out[piece.start * form.block_rows : piece.stop * form.block_rows])
    return np.ascontiguousarray(out[:rows].T)


def gather(ids: Array, data: Array, matrix: Quantized) -> Array:
    """The rows `ids` of `matrix`."""
    form, columns = matrix.format, matrix.shape[1]
    out = np.empty((len(ids), columns), np.float32)
    for piece in _pieces(len(ids), matrix, _PIECE):
        blocks, rows = np.divmod(ids[piece], form.block_rows)
        out[piece] = form.decode(data[blocks], columns, matrix.dtype)[rows + form.block_rows * np.arange(len(rows))]
    return out


def _pieces(blocks: int, matrix: Quantized, weights: int) -> Iterator[slice]:
    """Slices of blocks that each have about this many weights."""
    step = max(weights // (matrix.format.block_rows * matrix.shape[1]), 1)
    return (slice(start, start + step) for start in range(0, blocks, step))
