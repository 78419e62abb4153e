"""DLPack for host memory. NumPy does the work, but knows no bfloat16, so that crosses it labelled as uint16."""

import ctypes
from typing import Any

import numpy as np

from warpnet.core import dtypes
from warpnet.core.dtypes import Array

_UINT, _BFLOAT = 1, 4  # DLDataTypeCode

# Where the type code lies in each kind of capsule: 20 bytes into the DLTensor, which the versioned one puts at 32.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


def export(array: Array, options: dict[str, Any]) -> Any:
    """A capsule that shares `array`."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """Hands NumPy the capsule of `source`, and remembers whether it held bfloat16."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        self.was_bfloat = code.value == _BFLOAT
        if self.was_bfloat:
            code.value = _UINT
        return capsule


def receive(source: Any) -> Array:
    """An array that shares `source`."""
    relabelled: Any = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(dtypes.NUMPY["bfloat16"]) if relabelled.was_bfloat else array
