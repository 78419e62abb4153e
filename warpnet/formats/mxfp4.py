"""MXFP4: floats of four bits, times a power of two for every 32 columns. docs/quantization.md describes the layout.

A band of 16 rows is a series of tiles of 64 columns. A tile is its 32 scales, then its codes in the order of int4's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array, rounded
from warpnet.core.tensor import Shape
from warpnet.errors import UnsupportedError
from warpnet.formats.banded import BAND_ROWS, TILE_COLUMNS

BLOCK = 32  # the columns that share a scale
HEADER_BYTES, CODE_BYTES = 32, 512

_CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)  # of each code of a run


class Blocks(NamedTuple):
    """Some rows as gpt-oss's checkpoints have them."""

    pairs: Array
    """uint8 `[rows, columns / 2]`: an even column's code in the low nibble, and the next one's above it."""
    scales: Array
    """uint8 `[rows, columns / 32]`: the exponent plus 127, or 255 for NaN."""


@dataclass(unsafe_hash=True)
class Mxfp4:
    """A `WeightFormat` whose weights are `code * scale`. The scale and the result are rounded to the matrix's dtype."""

    name: str = "mxfp4"
    bits_per_weight = 4.25
    calibrated = False
    block = BLOCK
    block_rows = BAND_ROWS

    def data_shape(self, shape: Shape) -> Shape:
        return -(-shape[0] // BAND_ROWS), -(-shape[1] // TILE_COLUMNS) * (HEADER_BYTES + CODE_BYTES)

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        bands, tiles = len(data), data.reshape(len(data), -1, HEADER_BYTES + CODE_BYTES)
        scales = tiles[..., :HEADER_BYTES].reshape(bands, -1, 8, 2, 2).transpose(0, 2, 4, 1, 3)
        runs = tiles[..., HEADER_BYTES:].view(np.uint32).reshape(bands, -1, 8, 4, 2, 2).transpose(0, 2, 5, 1, 4, 3)
        values = _CODES.take(runs[..., None] >> _SHIFTS & 15)
        with np.errstate(all="ignore"):
            values *= rounded(_SCALES, dtype)[scales][..., None, None]
            return rounded(values.reshape(bands * BAND_ROWS, -1)[:, :columns], dtype)

    def values(self, source: Blocks) -> Array:
        """The weights, in float32."""
        codes = _CODES[np.stack([source.pairs & 15, source.pairs >> 4], axis=2)]
        with np.errstate(all="ignore"):
            values: Array = codes.reshape(*source.scales.shape, BLOCK) * _SCALES[source.scales][..., None]
        return values.reshape(len(values), -1)

    def encode(self, source: Blocks) -> Array:
        """The data of exactly these weights."""
        rows, blocks = source.scales.shape
        pairs = np.pad(source.pairs, ((0, -rows % BAND_ROWS), (0, blocks % 2 * BLOCK // 2)))
        scales = np.pad(source.scales, ((0, -rows % BAND_ROWS), (0, blocks % 2)))
        bands = len(pairs) // BAND_ROWS
        runs: Array = np.ascontiguousarray(pairs).view(np.uint32)
        for shift, mask in (4, 0x00F000F0), (8, 0x0000FF00):  # two swaps take the even nibbles to the low half
            moved = (runs ^ runs >> shift) & mask
            runs = runs ^ moved ^ moved << shift
        runs = np.ascontiguousarray(runs.reshape(bands, 8, 2, -1, 2, 4).transpose(0, 3, 1, 5, 4, 2))
        scales = scales.reshape(bands, 8, 2, -1, 2).transpose(0, 3, 1, 4, 2)
        parts = scales.reshape(bands, -1, HEADER_BYTES), runs.view(np.uint8).reshape(bands, -1, CODE_BYTES)
        return np.concatenate(parts, axis=2).reshape(bands, -1)

    def fit(self, weight: Array, importance: Array | None) -> Array:
        raise UnsupportedError("WarpNet reads MXFP4, but does not quantise to it; use 'int8' or 'int4'")


MXFP4 = Mxfp4()
