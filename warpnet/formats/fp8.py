"""8-bit floats, e4m3, times float32 scales. docs/quantization.md describes the layout byte by byte.

A band of 16 rows is its tiles and then its scales. A tile has 128 columns of each row in turn, and columns past the
matrix's are zero. The scales are those of the 16 rows, for each group of columns in turn, padded to 128 bytes.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.tensor import Shape

BAND_ROWS, TILE_COLUMNS = 16, 128
TILE_BYTES = BAND_ROWS * TILE_COLUMNS
LARGEST = 448.0
LEAST_PEAK = 1e-30  # stands for the largest magnitude of values that are all zero

_FITTED_AT_ONCE = 1 << 18


@dataclass(unsafe_hash=True)
class Fp8:
    """A `WeightFormat` whose weights are `code * scale` in float32. They are not rounded to the matrix's dtype."""

    group: int = 0
    """The columns of a row that share a scale, or 0 for all."""
    square: bool = False
    """Whether each aligned block of 128 rows and 128 columns has a single scale."""
    name: str = "fp8"
    calibrated = False
    block_rows = BAND_ROWS

    def __post_init__(self) -> None:
        self.bits_per_weight = 8 + (32 / self.group if self.group else 0)

    def groups(self, columns: int) -> int:
        """The number of scales in a row."""
        return -(-columns // self.group) if self.group else 1

    def data_shape(self, shape: Shape) -> Shape:
        return -(-shape[0] // BAND_ROWS), _code_bytes(shape[1]) + -(-self.groups(shape[1]) // 2) * 128

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        start, groups, rows = _code_bytes(columns), self.groups(columns), len(data) * BAND_ROWS
        codes = data[:, :start].reshape(len(data), -1, BAND_ROWS, TILE_COLUMNS).swapaxes(1, 2).reshape(rows, -1)
        scales = data[:, start:].view(np.float32).reshape(len(data), -1, BAND_ROWS)[:, :groups]
        return self.values(codes[:, :columns], scales.swapaxes(1, 2).reshape(rows, groups))

    def values(self, codes: Array, scales: Array) -> Array:
        """The weights of uint8 `codes`, `[rows, columns]`, and `scales`, `[rows, groups]`."""
        values = widen(codes)
        values *= scales.repeat(self.group, axis=1)[:, : codes.shape[1]] if self.group else scales
        return values

    def encode(self, codes: Array, scales: Array) -> Array:
        """The data of exactly these `values`."""
        (rows, columns), (bands, width) = codes.shape, self.data_shape(codes.shape)
        start, data = _code_bytes(columns), np.zeros((bands, width), np.uint8)
        codes = np.pad(codes, ((0, -rows % BAND_ROWS), (0, -columns % TILE_COLUMNS)))
        data[:, :start] = codes.reshape(bands, BAND_ROWS, -1, TILE_COLUMNS).swapaxes(1, 2).reshape(bands, -1)
        scales = np.pad(scales, ((0, -rows % BAND_ROWS), (0, 0))).reshape(bands, BAND_ROWS, -1).swapaxes(1, 2)
        data[:, start:].view(np.float32)[:, : scales[0].size] = scales.reshape(bands, -1)
        return data

    def fit(self, weight: Array, importance: Array | None) -> Array:
        out = np.empty(self.data_shape(weight.shape), np.uint8)
        step = max(_FITTED_AT_ONCE // (BAND_ROWS * weight.shape[1]), 1)
        for band in range(0, len(out), step):
            rows = weight[band * BAND_ROWS : (band + step) * BAND_ROWS]
            out[band : band + step] = self.encode(*narrow(rows, self.group))
        return out


def narrow(values: Array, group: int = 0) -> tuple[Array, Array]:
    """The codes and scales of a matrix, where the largest magnitude of each group of a row becomes the largest code."""
    from ml_dtypes import float8_e4m3fn

    rows, columns = values.shape
    group = group or columns
    groups = np.pad(values.astype(np.float32), ((0, 0), (0, -columns % group))).reshape(rows, -1, group)
    peaks = np.maximum(np.abs(groups).max(2), np.float32(LEAST_PEAK))
    with np.errstate(invalid="ignore"):  # a group that is not finite gets a scale that is not
        groups *= (np.float32(LARGEST) / peaks)[..., None]
        codes = groups.astype(float8_e4m3fn).view(np.uint8)
    return codes.reshape(rows, -1)[:, :columns], peaks * np.float32(1 / LARGEST)


def widen(codes: Array) -> Array:
    """The float32 values of uint8 codes."""
    values: Array = _code_values().take(codes)
    return values


@cache
def _code_values() -> Array:
    from ml_dtypes import float8_e4m3fn

    values: Array = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    return values


def _code_bytes(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_BYTES


FP8 = Fp8()
