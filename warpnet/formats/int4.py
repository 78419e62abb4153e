"""4-bit codes with a scale and an offset for every 64 columns, fitted to the importance of each column."""

import numpy as np

from warpnet.core.dtypes import Array, rounded
from warpnet.formats.banded import Banded, spanning

# A search starts with the group's range spanning each of these numbers of steps.
_SPANS = (15.0, 14.0, 14.5, 15.5, 16.0, 16.5, 17.0, 18.0)
_ROUNDS = 3
_LEAST_VARIANCE = 1e-4  # of codes; below it, a slope would be rounding noise
_NIBBLE_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)


class Int4(Banded):
    """A run is a little-endian uint32, with the even columns in its low half."""

    name = "int4"
    bits = 4
    bits_per_weight = 4.5
    calibrated = True
    stored_axes = "bsgtjr"

    def groups(self, tiles: int) -> int:
        return tiles

    def scales(self, groups: Array, importance: Array | None) -> tuple[Array, Array]:
        """From each start, alternate rounding with weighted least squares; keep the pair with the least error."""
        assert importance is not None
        share = importance / importance.sum(2, keepdims=True)  # a product with this is a weighted mean
        low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
        best_scale, best_offset = spanning(low, high, _SPANS[0])
        least = np.full(low.shape, np.inf, np.float32)
        for span in _SPANS:
            scale, offset = spanning(low, high, span)
            for _ in range(_ROUNDS):
                codes, misses = self.nearest(groups, scale, offset)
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

    def to_runs(self, codes: Array) -> Array:
        runs: Array = (codes.reshape(-1, 8) << _NIBBLE_SHIFTS).sum(1, dtype=np.uint32)
        return runs

    def from_runs(self, runs: Array) -> Array:
        pairs = np.empty((len(runs), 4), np.uint32)
        for index in range(4):
            np.bitwise_and(runs >> 4 * index, 0x000F000F, out=pairs[:, index])
        return pairs.view(np.uint16)


INT4 = Int4()
