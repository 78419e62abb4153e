"""WarpNet runs Hugging Face safetensors models on hand-written CUDA kernels, or on NumPy."""

import typing

from warpnet import nn, ops
from warpnet.backends.cuda.settings import use_kernels
from warpnet.checkpoint import load_safetensors, save_safetensors
from warpnet.convert import from_dlpack, tensor
from warpnet.core.tensor import Tensor
from warpnet.errors import (
    CheckpointError,
    DeviceError,
    InputError,
    InputTypeError,
    MissingFileError,
    NumericError,
    OutOfMemoryError,
    UnsupportedError,
    WarpNetError,
    WarpNetWarning,
)
from warpnet.graph import graph
from warpnet.tasks import Model, TruncationWarning, load

if typing.TYPE_CHECKING:
    from warpnet.profiler import profile
    from warpnet.tasks.generation import Generation
else:
    _ON_DEMAND = {"Generation": "warpnet.tasks.generation", "profile": "warpnet.profiler"}

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'warpnet' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(_ON_DEMAND[name]), name)


__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DeviceError",
    "Generation",
    "InputError",
    "InputTypeError",
    "MissingFileError",
    "Model",
    "NumericError",
    "OutOfMemoryError",
    "Tensor",
    "TruncationWarning",
    "UnsupportedError",
    "WarpNetError",
    "WarpNetWarning",
    "from_dlpack",
    "graph",
    "load",
    "load_safetensors",
    "nn",
    "ops",
    "profile",
    "save_safetensors",
    "tensor",
    "use_kernels",
]
