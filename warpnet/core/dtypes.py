"""Dtypes are named by strings; this maps them to and from NumPy's."""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from warpnet.errors import InputError, InputTypeError

Array = npt.NDArray[Any]

FLOATS = ("float32", "float16", "bfloat16")
PUBLIC = (*FLOATS, "int32")

# uint8 carries pixels to the device and is not offered to users.
NUMPY: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "int32": np.dtype(np.int32),
    "uint8": np.dtype(np.uint8),
}
NAMES = {dtype: name for name, dtype in NUMPY.items()}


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
    name = NAMES.get(array.dtype)
    if name is not None and name in PUBLIC:
        return name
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
