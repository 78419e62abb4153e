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
    from warpnet.tasks.generation import Generation
else:

    def __getattr__(name):
        if name != "Generation":
            raise AttributeError(f"module 'warpnet' has no attribute {name!r}")
        from warpnet.tasks.generation import Generation

        return Generation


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
    "save_safetensors",
    "tensor",
    "use_kernels",
]
