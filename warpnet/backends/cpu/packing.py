"""The bytes of a `Quantized`, and the values that they stand for.

A band of 16 rows is a run of groups. A group is a header, with each row's scale and offset in bfloat16, and then its
tiles of 64 columns. In a tile, row `2g + r` and column `32j + 8t + c` lie at `[g, t, j, r, c]` with four bits and at
`[j, g, t, r, c]` with eight, so that lane `4g + t` of a warp finds its operands of `mma.sync` in 16 bytes.
Eight 4-bit codes make a little-endian word, with the even columns in its low half.
"""

from collections.abc import Iterator

import numpy as np

from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.operands import BAND_ROWS, HEADER_BYTES, TILE_COLUMNS, Quantized

_STORED_AXES = {4: "bsgtjr", 8: "bsjgtr"}  # of runs of eight codes; b is the band and s the tile
_PLAIN_AXES = "bgrsjt"
_SIZES = {"g": 8, "r": 2, "s": -1, "j": 2, "t": 4}
_NIBBLE_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)
_BLOCK = 1 << 17  # weights unpacked at a time, which stay in the L2 cache


def pack(codes: Array, headers: Array, bits: int) -> Array:
    """The bytes of uint8 `codes` in whole tiles, and of `headers`, `[rows, groups, 2]`."""
    bands, groups = len(codes) // BAND_ROWS, headers.shape[1]
    if bits == 4:
        runs = (codes.reshape(-1, 8) << _NIBBLE_SHIFTS).sum(1, dtype=np.uint32)
    else:
        runs = np.ascontiguousarray(codes).view(np.uint64)
    tiles = _reorder(runs, bands, _PLAIN_AXES, _STORED_AXES[bits])
    heads = dtypes.convert(headers.reshape(bands, BAND_ROWS, groups, 2).swapaxes(1, 2), "bfloat16")
    parts = [part.view(np.uint8).reshape(bands, groups, -1) for part in (heads, tiles)]
    return np.concatenate(parts, axis=2).reshape(bands, -1)


def unpack(data: Array, matrix: Quantized) -> Array:
    """The float32 rows of some bands of `matrix`: `(code - 2 ** (bits - 1)) * scale + offset`.

    The scale, the offset and the result are each rounded to the matrix's dtype.
    """
    bands, bits, columns = len(data), matrix.bits, matrix.shape[1]
    groups = data.reshape(bands, -(-columns // TILE_COLUMNS) if bits == 4 else 1, -1)
    heads = groups[..., :HEADER_BYTES].view(dtypes.NUMPY["bfloat16"]).astype(np.float32)
    heads = dtypes.rounded(heads, matrix.dtype).reshape(bands, -1, BAND_ROWS, 2).swapaxes(1, 2)
    runs = _reorder(groups[..., HEADER_BYTES:].view(f"u{bits}"), bands, _STORED_AXES[bits], _PLAIN_AXES).reshape(-1)
    if bits == 4:
        pairs = np.empty((len(runs), 4), np.uint32)
        for index in range(4):
            np.bitwise_and(runs >> 4 * index, 0x000F000F, out=pairs[:, index])
        runs = pairs.reshape(-1)
    values = runs.view(np.uint16 if bits == 4 else np.uint8).astype(np.float32).reshape(*heads.shape[:3], -1)
    values -= 1 << bits - 1
    values *= heads[..., :1]
    values += heads[..., 1:]
    return dtypes.rounded(values.reshape(bands * BAND_ROWS, -1)[:, :columns], matrix.dtype)


def multiply(x: Array, data: Array, matrix: Quantized) -> Array:
    """`x @ matrix.T`, without ever holding all of its values."""
    out = np.empty((len(data) * BAND_ROWS, len(x)), np.float32)
    for bands in band_blocks(len(data), matrix.shape[1], _BLOCK if len(x) < 64 else 8 * _BLOCK):
        np.matmul(unpack(data[bands], matrix), x.T, out=out[bands.start * BAND_ROWS : bands.stop * BAND_ROWS])
    return np.ascontiguousarray(out[: matrix.shape[0]].T)


def gather(ids: Array, data: Array, matrix: Quantized) -> Array:
    """The rows `ids` of `matrix`."""
    out = np.empty((len(ids), matrix.shape[1]), np.float32)
    for block in band_blocks(len(ids), matrix.shape[1]):
        bands, rows = np.divmod(ids[block], BAND_ROWS)
        out[block] = unpack(data[bands], matrix)[rows + BAND_ROWS * np.arange(len(rows))]
    return out


def band_blocks(bands: int, columns: int, weights: int = _BLOCK) -> Iterator[slice]:
    """Slices of bands that each have about this many weights."""
    step = max(weights // (BAND_ROWS * columns), 1)
    return (slice(start, start + step) for start in range(0, bands, step))


def _reorder(runs: Array, bands: int, old: str, new: str) -> Array:
    shaped = runs.reshape([_SIZES.get(axis, bands) for axis in old])
    return np.ascontiguousarray(shaped.transpose([old.index(axis) for axis in new]))
