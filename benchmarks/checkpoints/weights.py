"""Random weights that cost no more to make than to copy.

Drawing eight billion normal numbers would take longer than the benchmark. So each tensor repeats one pool of them, from
an offset that its name decides. The pool's length is prime, so no two rows of a matrix start at the same place.
"""

import math
import zlib
from functools import cache

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

_POOL_SIZE = 4_194_319
_VECTOR_DEVIATION = 0.02


@cache
def _pool(mean: float, deviation: float) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)
    return np.tile((mean + deviation * values).astype(ml_dtypes.bfloat16), 2)  # twice, so that any period is a slice


def period(name: str, shape: Shape, deviation: float, spread: tuple[float, float] | None = None) -> np.ndarray:
    """The bfloat16 values that the flattened tensor repeats. `deviation` is that of a matrix.

    Norm gains lie around 1 and biases around 0, but not exactly there: that would hide a kernel which ignores them.
    A `spread` gives the mean and deviation outright.
    """
    mean = 0.0
    if len(shape) == 1:
        mean = 0.0 if name.endswith(".bias") else 1.0
        deviation = _VECTOR_DEVIATION
    start = zlib.crc32(name.encode()) % _POOL_SIZE
    return _pool(*spread or (mean, deviation))[start : start + min(math.prod(shape), _POOL_SIZE)]


def tensor(name: str, shape: Shape, deviation: float) -> np.ndarray:
    """The whole tensor."""
    return np.resize(period(name, shape, deviation), shape)
