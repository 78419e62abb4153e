"""The weight source of another program's FP8 checkpoint. Codes and scales move into WarpNet's layout unchanged."""

import math
from functools import partial

import numpy as np

from warpnet.checkpoint.foreign_fp8 import Coded, Fp8Weights
from warpnet.checkpoint.mapped import release
from warpnet.core.dtypes import NUMPY, Array
from warpnet.core.operands import Matrix
from warpnet.formats.fp8 import BAND_ROWS, FP8, TILE_COLUMNS, Fp8
from warpnet.models.sources import Wanted, WeightSource
from warpnet.quantize.repacking import RepackingSource


class Fp8Source(RepackingSource):
    """Keeps each FP8 matrix in FP8."""

    weights: Fp8Weights

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner)
        self.format = FP8

    def matrix(self, wanted: Wanted) -> Matrix:
        found = [self.weights.coded(name, shape) for name, shape in wanted.parts.items()]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found) or (wanted.table and "lm_head" not in wanted.name):  # no kernel looks up FP8 rows
            return self.inner.matrix(wanted)
        format = _holding(parts)
        return self.deferred(wanted, format, partial(self._repacked, wanted, parts, format))

    def _repacked(self, wanted: Wanted, parts: list[Coded], format: Fp8) -> Array:
        for name in wanted.parts:
            self.weights.refuse_nan(name)
        pieces = [piece for part in parts for piece in part.pieces(format.group)]
        if any(len(part.codes) % BAND_ROWS for part in parts[:-1]):  # a band would end with a part
            pieces = [(np.concatenate([codes for codes, _ in pieces]), np.concatenate([own for _, own in pieces]))]
        data, start = np.empty(format.data_shape(wanted.shape), np.uint8), 0
        for bands in (format.encode(*piece) for piece in pieces):
            data[start : start + len(bands)] = bands
            start += len(bands)
        for part in parts:
            release(part.codes)
        return data

    def needed_bytes(self, dtype: str) -> int:
        return self.weights.unread_bytes(NUMPY[dtype].itemsize)


def _holding(parts: list[Coded]) -> Fp8:
    """The format that holds the rows of all these exactly, and that has the fastest kernels."""
    group = math.gcd(*(part.block[1] for part in parts))
    if not group or group % TILE_COLUMNS:
        return Fp8(group)
    edges = [*(part.block[0] for part in parts), *(len(part.codes) for part in parts[:-1])]
    return Fp8(TILE_COLUMNS, square=not any(edge % TILE_COLUMNS for edge in edges))
