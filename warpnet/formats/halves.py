"""A float32 matrix that stays in its checkpoint's 16 bits. The CPU's kernels widen it as they read, which is exact."""

from dataclasses import dataclass

import numpy as np

from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Shape


@dataclass(unsafe_hash=True)
class Halves:
    """A `WeightFormat` whose rows are the bytes of values in the dtype `name`."""

    name: str
    bits_per_weight = 16.0
    calibrated = False
    block_rows = 1

    def data_shape(self, shape: Shape) -> Shape:
        return shape[0], 2 * shape[1]

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        return dtypes.rounded(data.view(dtypes.NUMPY[self.name]).astype(np.float32), dtype)

    def fit(self, weight: Array, importance: Array | None) -> Array:
        return dtypes.convert(weight, self.name).view(np.uint8)
