"""Chooses the scales, offsets and codes of a `Quantized`."""

import numpy as np

from warpnet.backends.cpu.packing import band_blocks, pack
from warpnet.core.dtypes import Array, rounded
from warpnet.core.operands import BAND_ROWS, TILE_COLUMNS, packed_shape

# A 4-bit search starts with the group's range spanning each of these numbers of steps.
SPANS = (15.0, 14.0, 14.5, 15.5, 16.0, 16.5, 17.0, 18.0)
ROUNDS = 3
_LEAST_VARIANCE = 1e-4  # of codes; below it, a slope would be rounding noise


def quantize(weight: Array, bits: int, importance: Array | None) -> Array:
    """The bytes of `weight`. Its last row and column are repeated to fill whole tiles, and count for nothing."""
    out = np.empty(packed_shape(weight.shape, bits), np.uint8)
    columns, spare = weight.shape[1], -weight.shape[1] % TILE_COLUMNS
    for bands in band_blocks(len(out), columns, 1 << 16):
        rows = weight[bands.start * BAND_ROWS : bands.stop * BAND_ROWS].astype(np.float32)
        rows = np.pad(rows, ((0, -len(rows) % BAND_ROWS), (0, spare)), "edge")
        if importance is None:
            groups = rows.T[None]
            scale, offset = _spanning(groups.min(1, keepdims=True), groups.max(1, keepdims=True), 255)
        else:
            groups = np.ascontiguousarray(rows.T).reshape(-1, TILE_COLUMNS, len(rows))
            scale, offset = _search(groups, np.pad(importance, (0, spare)).reshape(-1, 1, TILE_COLUMNS))
        codes = _nearest(groups, scale, offset, bits)[0] + (1 << bits - 1)
        headers = np.concatenate([scale, offset], axis=1).transpose(2, 0, 1)
        out[bands] = pack(codes.astype(np.uint8).reshape(-1, len(rows)).T, headers, bits)
    return out


def _spanning(low: Array, high: Array, steps: float) -> tuple[Array, Array]:
    """The scale and offset that put the middle of the range at the middle of the codes, which is -1/2."""
    scale = rounded((high - low) / steps, "bfloat16")
    return scale, rounded((low + high + scale) / 2, "bfloat16")


def _nearest(groups: Array, scale: Array, offset: Array, bits: int) -> tuple[Array, Array]:
    """The signed codes, and what they miss the weights by, in steps."""
    exact = groups - offset
    exact *= np.where(scale > 1e-30, 1 / scale, 0)
    codes = np.rint(exact)
    codes.clip(-(1 << bits - 1), (1 << bits - 1) - 1, out=codes)
    exact -= codes
    return codes, exact


def _search(groups: Array, importance: Array) -> tuple[Array, Array]:
    """From each start, alternate rounding with weighted least squares; keep the pair with the least weighted error.

    `groups` is `[groups, columns, rows]`, so a product with `share` is a weighted mean.
    """
    share = importance / importance.sum(2, keepdims=True)
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    (best_scale, best_offset), least = _spanning(low, high, SPANS[0]), np.full(low.shape, np.inf, np.float32)
    for span in SPANS:
        scale, offset = _spanning(low, high, span)
        for _ in range(ROUNDS):
            codes, misses = _nearest(groups, scale, offset, 4)
            error = share @ (misses * misses) * scale * scale
            better = error < least
            for kept, found in (least, error), (best_scale, scale), (best_offset, offset):
                np.copyto(kept, found, where=better)
            mean_code, mean_miss = share @ codes, share @ misses
            variance = share @ (codes * codes) - mean_code * mean_code
            covariance = share @ (codes * misses) - mean_code * mean_miss
            slope = np.where(variance > _LEAST_VARIANCE, covariance / variance, 0).clip(-0.5, 0.5)
            offset = rounded(offset + scale * (mean_miss - slope * mean_code), "bfloat16")
            scale = rounded(scale + scale * slope, "bfloat16")
    return best_scale, best_offset
