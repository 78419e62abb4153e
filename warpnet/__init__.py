"""WarpNet runs Hugging Face safetensors models on hand-written CUDA and CPU kernels."""

import sys
from importlib import import_module
from types import ModuleType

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

# Importing the package loads nothing slow, so that the `warpnet` command can handle Ctrl-C before NumPy is imported.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from warpnet import nn, ops
    from warpnet.checkpoint import load_safetensors, save_safetensors
    from warpnet.convert import from_dlpack, tensor
    from warpnet.core.kernels import use_kernels
    from warpnet.core.tensor import Tensor
    from warpnet.graph import graph
    from warpnet.profiler import profile
    from warpnet.tasks import Model, TruncationWarning, load
    from warpnet.tasks.generation import Generation, ToolCall
    from warpnet.tasks.transcription import Segment, Transcription
else:
    _SUBMODULES = ("nn", "ops")
    _DEFINED_IN = {
        "Generation": "warpnet.tasks.generation",
        "Model": "warpnet.tasks",
        "Segment": "warpnet.tasks.transcription",
        "Tensor": "warpnet.core.tensor",
        "ToolCall": "warpnet.tasks.generation",
        "Transcription": "warpnet.tasks.transcription",
        "TruncationWarning": "warpnet.tasks",
        "from_dlpack": "warpnet.convert",
        "graph": "warpnet.graph",
        "load": "warpnet.tasks",
        "load_safetensors": "warpnet.checkpoint",
        "profile": "warpnet.profiler",
        "save_safetensors": "warpnet.checkpoint",
        "tensor": "warpnet.convert",
        "use_kernels": "warpnet.core.kernels",
    }

    def __getattr__(name):
        if name in _SUBMODULES:
            return import_module(f"warpnet.{name}")
        if name not in _DEFINED_IN:
            raise AttributeError(f"module 'warpnet' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_DEFINED_IN[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})

    class _Package(ModuleType):
        def __setattr__(self, name, value):
            """Python binds each submodule here as it is imported, but `warpnet.graph` must remain the function."""
            if not (name == "graph" and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __reduce__(self):
            """Ray, Dask and Spark pickle the modules that a function uses, but know only plain ones."""
            return import_module, (self.__name__,)

    sys.modules[__name__].__class__ = _Package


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
    "Segment",
    "Tensor",
    "ToolCall",
    "Transcription",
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
