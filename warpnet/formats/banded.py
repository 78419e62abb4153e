"""The layout that int8 and int4 share. docs/quantization.md describes it byte by byte.

A band of 16 rows is a series of groups. A group is a header, with each row's scale and offset in bfloat16, and then its
tiles of 64 columns. A tile's codes are ordered so that lane `4g + t` of a warp finds its operands of `mma.sync`, which
are rows `2g + r` and columns `32j + 8t + c`, in 16 bytes. A *run* is the eight codes of one value of `g, r, j, t`.
"""

from abc import abstractmethod
from collections.abc import Hashable

import numpy as np

from warpnet.core import dtypes
from warpnet.core.dtypes import Array, rounded
from warpnet.core.tensor import Shape

BAND_ROWS, TILE_COLUMNS, HEADER_BYTES = 16, 64, 64

# The axes of an array of runs, in the matrix's own order. b is the band and s the tile.
_PLAIN_AXES = "bgrsjt"
_AXIS_SIZES = {"g": 8, "r": 2, "s": -1, "j": 2, "t": 4}
_FITTED_AT_ONCE = 1 << 16  # weights, so that the search's arrays stay in the L2 cache


class Banded(Hashable):
    """A `WeightFormat` whose weights are `(code - 2 ** (bits - 1)) * scale + offset`.

    The scale, the offset and the result are each rounded to the matrix's dtype.
    """

    name: str
    bits: int
    bits_per_weight: float
    calibrated: bool
    stored_axes: str
    """The order of the runs in memory: the letters of `_PLAIN_AXES`, outermost first."""
    block_rows = BAND_ROWS

    def __hash__(self) -> int:
        return hash(self.name)

    @abstractmethod
    def groups(self, tiles: int) -> int:
        """The number of groups in a band of this many tiles."""

    @abstractmethod
    def scales(self, groups: Array, importance: Array | None) -> tuple[Array, Array]:
        """The scale and offset, each `[groups, 1, rows]`, of weights `[groups, columns, rows]`."""

    @abstractmethod
    def to_runs(self, codes: Array) -> Array:
        """Contiguous uint8 codes as one unsigned integer for each eight."""

    @abstractmethod
    def from_runs(self, runs: Array) -> Array:
        """The inverse of `to_runs`, in any integer dtype."""

    def data_shape(self, shape: Shape) -> Shape:
        bands, tiles = -(-shape[0] // BAND_ROWS), -(-shape[1] // TILE_COLUMNS)
        return bands, tiles * BAND_ROWS * TILE_COLUMNS * self.bits // 8 + self.groups(tiles) * HEADER_BYTES

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        bands = len(data)
        groups = data.reshape(bands, self.groups(-(-columns // TILE_COLUMNS)), -1)
        headers = groups[..., :HEADER_BYTES].view(dtypes.NUMPY["bfloat16"]).astype(np.float32)
        headers = rounded(headers, dtype).reshape(bands, -1, BAND_ROWS, 2).swapaxes(1, 2)
        runs = _reorder(groups[..., HEADER_BYTES:].view(f"u{self.bits}"), bands, self.stored_axes, _PLAIN_AXES)
        values = self.from_runs(runs.reshape(-1)).astype(np.float32).reshape(*headers.shape[:3], -1)
        values -= 2 ** (self.bits - 1)
        values *= headers[..., :1]
        values += headers[..., 1:]
        return rounded(values.reshape(bands * BAND_ROWS, -1)[:, :columns], dtype)

    def fit(self, weight: Array, importance: Array | None) -> Array:
        """The last row and column are repeated to fill whole tiles, and count for nothing."""
        out = np.empty(self.data_shape(weight.shape), np.uint8)
        spare = -weight.shape[1] % TILE_COLUMNS
        count = self.groups((weight.shape[1] + spare) // TILE_COLUMNS)
        if importance is not None:
            importance = np.pad(importance, (0, spare)).reshape(count, 1, -1)
        step = max(_FITTED_AT_ONCE // (BAND_ROWS * weight.shape[1]), 1)
        for band in range(0, len(out), step):
            rows = weight[band * BAND_ROWS : (band + step) * BAND_ROWS].astype(np.float32)
            rows = np.pad(rows, ((0, -len(rows) % BAND_ROWS), (0, spare)), "edge")
            groups = np.ascontiguousarray(rows.T).reshape(count, -1, len(rows))
            scale, offset = self.scales(groups, importance)
            codes = self.nearest(groups, scale, offset)[0] + 2 ** (self.bits - 1)
            headers = np.concatenate([scale, offset], axis=1).transpose(2, 0, 1)
            out[band : band + step] = self._encode(codes.astype(np.uint8).reshape(-1, len(rows)).T, headers)
        return out

    def encode(self, codes: Array, scales: Array) -> Array:
        """The data of exactly `codes * scales`. Codes are int8, and each bfloat16 scale spans whole groups."""
        padded = np.pad(codes, ((0, -len(codes) % BAND_ROWS), (0, -codes.shape[1] % TILE_COLUMNS)))
        headers = np.zeros((len(padded), self.groups(padded.shape[1] // TILE_COLUMNS), 2), np.float32)
        headers[: len(codes), :, 0] = scales.repeat(headers.shape[1] // scales.shape[1], axis=1)
        return self._encode(padded.view(np.uint8) + np.uint8(2 ** (self.bits - 1)), headers)

    def nearest(self, groups: Array, scale: Array, offset: Array) -> tuple[Array, Array]:
        """The signed codes, and what they miss the weights by, in steps of the scale."""
        exact = groups - offset
        exact *= np.where(scale > 1e-30, 1 / scale, 0)
        codes = np.rint(exact)
        codes.clip(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1, out=codes)
        exact -= codes
        return codes, exact

    def _encode(self, codes: Array, headers: Array) -> Array:
        """The data of `codes` in whole tiles, and of `headers`, `[rows, groups, 2]`."""
        bands, groups = len(codes) // BAND_ROWS, headers.shape[1]
        tiles = _reorder(self.to_runs(np.ascontiguousarray(codes)), bands, _PLAIN_AXES, self.stored_axes)
        headers = dtypes.convert(headers.reshape(bands, BAND_ROWS, groups, 2).swapaxes(1, 2), "bfloat16")
        parts = [part.view(np.uint8).reshape(bands, groups, -1) for part in (headers, tiles)]
        return np.concatenate(parts, axis=2).reshape(bands, -1)


def spanning(low: Array, high: Array, steps: float) -> tuple[Array, Array]:
    """The scale and offset with which a range takes `steps` steps, centred on the codes, whose middle is -1/2."""
    scale = rounded((high - low) / steps, "bfloat16")
    return scale, rounded((low + high + scale) / 2, "bfloat16")


def _reorder(runs: Array, bands: int, old: str, new: str) -> Array:
    shaped = runs.reshape([_AXIS_SIZES.get(axis, bands) for axis in old])
    return np.ascontiguousarray(shaped.transpose([old.index(axis) for axis in new]))
