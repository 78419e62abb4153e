"""Dtypes are named by strings; this maps them to and from NumPy's."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from warpnet.errors import InputError, InputTypeError

Array = npt.NDArray[Any]

FLOATS = ("float32", "float16", "bfloat16")
PUBLIC = (*FLOATS, "int32")
ALL = (*PUBLIC, "uint8")  # uint8 carries pixels and quantised weights, and is not offered to users


class _NumpyDtypes(dict[str, np.dtype[Any]]):
    """Filled on demand: importing ml_dtypes can take longer than all the rest of loading a model."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        if name not in ALL:
            raise KeyError(name)
        if name == "bfloat16":
            import ml_dtypes

            return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))
        return self.setdefault(name, np.dtype(name))


class _Names(dict[np.dtype[Any], str]):
    def __missing__(self, dtype: np.dtype[Any]) -> str:
        if NUMPY[dtype.name] != dtype:  # the other byte order
            raise KeyError(dtype)
        return self.setdefault(dtype, dtype.name)


# Only subscript these two; `ALL` lists the names.
NUMPY, NAMES = _NumpyDtypes(), _Names()


def nbytes(shape: tuple[int, ...], dtype: str) -> int:
    """The bytes that an array of this shape and dtype takes."""
    return math.prod(shape) * NUMPY[dtype].itemsize


def resolve(dtype: object, allowed: tuple[str, ...] = PUBLIC) -> str:
    """The name of `dtype`, which is a name or a NumPy dtype."""
    name = dtype
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        name = np.dtype(dtype).name
    if not isinstance(name, str) or name not in allowed:
        raise InputTypeError(f"dtype {dtype!r} is not supported; use one of {', '.join(allowed)}")
    return name


def nearest(array: Array) -> str:
    """The public dtype that holds `array`'s kind of number."""
    if array.dtype.name in PUBLIC:
        return array.dtype.name
    if array.dtype.kind in "iub":
        return "int32"
    if array.dtype.kind == "f":
        return "float32"
    raise InputTypeError(f"a tensor holds real numbers, but the data has dtype {array.dtype}")


def convert(array: Array, dtype: str) -> Array:
    """`array` as aligned, contiguous `dtype`; a copy only where one is needed."""
    if dtype == "int32" and array.size and not np.can_cast(array.dtype, np.int32):
        low, high = float(array.min()), float(array.max())
        if not -(2**31) <= low <= high < 2**31:
            raise InputError(f"values from {low} to {high} do not fit int32")
    with np.errstate(over="ignore"):
        return np.require(array, NUMPY[dtype], ["C", "A", "E"])


def rounded(x: Array, dtype: str) -> Array:
    """Float32 `x` with only the precision of `dtype`."""
    return x if dtype == "float32" else x.astype(NUMPY[dtype]).astype(np.float32)
