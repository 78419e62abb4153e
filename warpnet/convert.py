"""Tensors from other libraries' arrays."""

from typing import Any

import numpy as np

from warpnet.backends import get_backend
from warpnet.core import dtypes
from warpnet.core.backend import DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError, WarpNetError


def tensor(data: Any, dtype: object = None, device: str | None = None) -> Tensor:
    """A tensor that holds a copy of `data`: an array, nested lists, a number or another tensor.

    Without a `dtype`, 16-bit floats stay as they are, other floats become float32 and integers int32.
    Without a `device`, a tensor stays where it is and anything else goes to the CPU.
    """
    backend = data._backend if device is None and isinstance(data, Tensor) else get_backend(device or "cpu")
    try:
        if hasattr(data, "detach"):  # PyTorch's: NumPy cannot read one in bfloat16, on a GPU or with a gradient
            data = data.detach().cpu()
            data = from_dlpack(data) if str(data.dtype).endswith("bfloat16") else data
        array = np.asarray(data)
    except WarpNetError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"tensor: cannot read {type(data).__name__} as an array of numbers: {error}") from error
    nearest = dtypes.nearest(array)
    converted = dtypes.convert(array, nearest if dtype is None else dtypes.resolve(dtype))
    if backend.traits.shares_host_memory and np.may_share_memory(converted, array):
        converted = converted.copy()
    return backend.upload(converted)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of a PyTorch, CuPy, NumPy or other DLPack array.

    Work already queued on the producer's stream is waited for. A source that is not contiguous is copied.
    """
    if isinstance(source, Tensor):
        return source
    if not hasattr(source, "__dlpack_device__"):
        raise InputTypeError(f"from_dlpack: {type(source).__name__} does not support DLPack; use warpnet.tensor")
    kind, index = source.__dlpack_device__()
    if kind not in (DLPACK_CPU, DLPACK_PINNED, DLPACK_CUDA):
        raise InputError(f"from_dlpack: DLPack device type {int(kind)} is neither the CPU nor a CUDA GPU")
    backend = get_backend(f"cuda:{index}" if kind == DLPACK_CUDA else "cpu")
    try:
        return backend.from_dlpack(source)
    except WarpNetError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"from_dlpack: the {type(source).__name__} cannot be shared: {error}") from error
