"""Safetensors files as dictionaries of tensors."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from warpnet.backends import get_backend
from warpnet.checkpoint.mapped import STORED_DTYPES
from warpnet.checkpoint.weights import map_weights
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError, MissingFileError, UnsupportedError


def load_safetensors(path: str | os.PathLike[str], device: str = "cpu") -> dict[str, Tensor]:
    """The tensors in a safetensors file, in the shards of an index, or in a model's folder.

    float64 becomes float32, and integers and booleans become int32. The tensors are copies, so they outlive the file.
    """
    backend = get_backend(device)
    source, arrays = map_weights(_path("load_safetensors", path))
    tensors = {}
    for name, array in arrays.items():
        try:
            converted = dtypes.convert(array, dtypes.nearest(array))
        except InputError as error:
            raise UnsupportedError(f"{source}: tensor {name!r} cannot be loaded: {error}") from None
        shares_file = backend.traits.shares_host_memory and not converted.flags.writeable
        tensors[name] = backend.upload(converted.copy() if shares_file else converted)
    return tensors


def save_safetensors(tensors: Mapping[str, Tensor | Array], path: str | os.PathLike[str]) -> None:
    """Write tensors or NumPy arrays by name. A failed or interrupted save leaves any earlier file as it was."""
    if not isinstance(tensors, Mapping):
        raise InputTypeError(f"save_safetensors: tensors must map names to tensors, got {type(tensors).__name__}")
    metadata = {"format": "pt"}  # transformers looks for this mark
    write_safetensors(tensors, _path("save_safetensors", path), metadata, "save_safetensors")


def write_safetensors(tensors: Mapping[str, Tensor | Array], path: Path, metadata: dict[str, str], caller: str) -> None:
    """As `save_safetensors`, with `metadata` in the header."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    target = Path(os.path.realpath(path))
    arrays = {name: _storable(name, value) for name, value in tensors.items()}
    if not target.parent.is_dir():
        raise MissingFileError(f"{caller}: the folder {target.parent} does not exist; create it first")
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode  # save_file may ignore the umask
        save_file(arrays, partial, metadata=metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{caller}: cannot write {target}: {error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _path(function: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputTypeError(f"{function}: path must be a file's path, got {path!r:.60}")
    return Path(os.path.expanduser(path))


def _storable(name: object, value: object) -> Array:
    if not isinstance(name, str) or not name.isprintable() or name == "__metadata__":
        raise InputError(f"save_safetensors: {name!r} cannot name a tensor; use a printable string")
    array = value.numpy() if isinstance(value, Tensor) else value
    if not isinstance(array, np.ndarray) or array.dtype.name not in STORED_DTYPES.values() or not array.dtype.isnative:
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise InputTypeError(f"save_safetensors: {name!r} must be a Tensor or an array of real numbers, got {found}")
    return np.require(array, requirements="C")  # save_file writes memory as it lies, whatever the strides
