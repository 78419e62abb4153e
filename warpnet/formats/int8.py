"""8-bit codes with one scale and offset for each row, which span the row's range."""

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.formats.banded import Banded, spanning


class Int8(Banded):
    """A run is eight bytes in the order of their columns."""

    name = "int8"
    bits = 8
    bits_per_weight = 8.0
    calibrated = False
    stored_axes = "bsjgtr"

    def groups(self, tiles: int) -> int:
        return 1

    def scales(self, groups: Array, importance: Array | None) -> tuple[Array, Array]:
        return spanning(groups.min(1, keepdims=True), groups.max(1, keepdims=True), 255)

    def to_runs(self, codes: Array) -> Array:
        return codes.view(np.uint64)

    def from_runs(self, runs: Array) -> Array:
        return runs.view(np.uint8)


INT8 = Int8()
