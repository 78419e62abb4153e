"""A folder's tensors, which a model pulls by name and shape."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.files import relative_name
from warpnet.checkpoint.mapped import map_file, release
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError, MissingFileError, UnsupportedError, WarpNetError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_BUFFERS = ("position_ids", "token_type_ids", "inv_freq")  # stored by some versions, and implied by the config
_QUANTIZED_PARTS = (".qweight", ".scales", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_BLOCK = 1 << 18  # elements converted or compared at a time
_THREADS = 4


def shard_names(index: Path) -> dict[str, str]:
    """The file that holds each tensor, according to a shard index."""
    config = Config.read(index)
    files = config.section("weight_map")
    if not files.values:
        raise config.invalid("weight_map", "an object that maps tensors to files")
    checked = {file: relative_name(file, index) for file in set(map(files.text, files.values))}
    return {name: checked[file] for name, file in files.values.items()}


def no_weights(place: object, files: Collection[str]) -> WarpNetError:
    """The error for a folder or repository that holds `files` but no weights that WarpNet reads."""
    adapter = [name in files for name in ("adapter_config.json", "adapter_model.safetensors")]
    if all(adapter):
        return UnsupportedError(f"{place} holds only an adapter, whose tensors are in adapter_model.safetensors")
    if any(adapter):
        return UnsupportedError(
            f"{place} holds part of an adapter, which needs both adapter_config.json and adapter_model.safetensors; "
            "save it again with peft"
        )
    for file in sorted(files):
        if file.startswith("pytorch_model") or file.endswith((".pt", ".pth", ".ckpt")):
            return UnsupportedError(
                f"{place} has {file} but no {SINGLE_FILE}. WarpNet reads no pickles, since they can run code; "
                "load the model in transformers or sentence-transformers and save it again, which writes safetensors"
            )
    if others := sorted(file for file in files if file.endswith(".gguf")):
        return MissingFileError(
            f"{place} has no config.json with safetensors, but has GGUF files: {', '.join(others):.1000}. Give the "
            "path of one, or on the hub its type, as in 'owner/model:Q8_0'"
        )
    if others := sorted(file for file in files if file.endswith(".safetensors")):
        return MissingFileError(
            f"{place} has {others[0]} but neither {SINGLE_FILE} nor {INDEX_FILE}; rename the file, or add the index"
        )
    return MissingFileError(f"{place} has no {SINGLE_FILE} or {INDEX_FILE}; WarpNet needs weights in safetensors")


def map_weights(path: Path, *, fp8: bool = False) -> tuple[Path, dict[str, Array]]:
    """The tensors of a safetensors file, a shard index or a folder that holds either, and the file that lists them."""
    if os.path.isdir(path):
        name = next((name for name in (SINGLE_FILE, INDEX_FILE) if os.path.lexists(path / name)), None)
        if name is None:
            raise no_weights(path, [file.name for file in path.glob("*")])
        path /= name
    if not path.name.endswith(".index.json"):
        return path, map_file(path, fp8=fp8)
    files = shard_names(path)
    shards = {}
    for file in dict.fromkeys(files.values()):
        if not os.path.exists(path.parent / file):
            raise MissingFileError(f"{path} names the shard {file}, which is missing; download the model again")
        shards[file] = map_file(path.parent / file, fp8=fp8)
    for name, file in files.items():
        if name not in shards[file]:
            raise CheckpointError(f"{path} puts tensor {name!r} in {file}, which lacks it; download the model again")
    return path, {name: shards[file][name] for name, file in files.items()}


def plain_name(stored: str, prefixes: tuple[str, ...]) -> str:
    """The name by which a family asks for a stored tensor."""
    name = stored.removeprefix(next(filter(stored.startswith, prefixes), ""))
    for old, new in _OLD_NAMES.items():
        name = name.removesuffix(old) + new if name.endswith(old) else name
    return name


def _blocks(array: Array) -> Iterator[Array]:
    rows = max(_BLOCK * len(array) // max(array.size, 1), 1)
    return (array[start : start + rows] for start in range(0, len(array), rows))


class Weights:
    """Hands out tensors, and remembers which so that `finish` can refuse a checkpoint with any left over.

    Names lose any of `prefixes`, and `LayerNorm.gamma` and `.beta` read as `.weight` and `.bias`.
    """

    computed: Collection[str] = ()
    """The tensors that an adapter changes, so that each `claim` may have a cost."""
    settings_name = "config.json"
    quantized_by: str | None = None
    """The types or the method in which another program quantised the matrices, if one did."""

    def __init__(self, path: Path, prefixes: tuple[str, ...] = (), stored: Mapping[str, Array] | None = None) -> None:
        self._prefixes = prefixes
        self.source, stored = map_weights(path) if stored is None else (path, stored)
        self.prefixed = any(name.startswith(prefixes) for name in stored)
        """Whether the names had a prefix, as those saved from a model with a head do."""
        self._arrays: dict[str, Array] = {}
        for stored_name, array in stored.items():
            name = plain_name(stored_name, prefixes)
            if name in self._arrays:
                raise CheckpointError(f"{self.source} holds tensor {name!r} under two names; save the model again")
            self._arrays[name] = array
        self._unread = {name for name in self._arrays if name.rpartition(".")[2] not in _BUFFERS}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def take(self, name: str, shape: tuple[int, ...], dtype: str = "float32") -> Array:
        """The tensor as an aligned array of `dtype`: a read-only view of the file, unless it has to be converted."""
        return self.convert(name, self.claim(name, shape), dtype)

    def join(self, shapes: Mapping[str, tuple[int, ...]], dtype: str, *, transposed: bool = False) -> Array:
        """As `take`, for the rows of these tensors one after another, or for their columns if `transposed`.

        A copy is filled block by block, so neither the file's pages nor a wider form of them pile up beside it.
        """
        parts = {name: self.claim(name, shape) for name, shape in shapes.items()}
        first = next(iter(parts.values()))
        if len(parts) == 1 and not transposed and first.dtype == dtypes.NUMPY[dtype] and first.flags.aligned:
            return first
        shape = (sum(map(len, parts.values())), *first.shape[1:])
        out, start = np.empty(shape[::-1] if transposed else shape, dtypes.NUMPY[dtype]), 0
        for name, part in parts.items():
            self._fill((out.T if transposed else out)[start : start + len(part)], name, part, dtype)
            start += len(part)
            release(part)  # reading a block can map the end of the one before again
        return out

    def _fill(self, rows: Array, name: str, part: Array, dtype: str) -> None:
        """NumPy rounds to float16 slowly, so threads share that. An executor would refuse once `main` has returned."""
        pairs, errors = list(zip(_blocks(rows), _blocks(part), strict=True)), []
        shares = min(_THREADS, len(pairs)) if dtype == "float16" and part.dtype != np.float16 else 1

        def copy(share: int) -> None:
            try:
                for to, block in pairs[share :: shares or 1]:
                    to[...] = self.convert(name, block, dtype)
                    release(block)
            except Exception as error:
                errors.append(error)

        helpers = [threading.Thread(target=copy, args=[share]) for share in range(1, shares)]
        for helper in helpers:
            helper.start()
        copy(0)
        for helper in helpers:
            helper.join()
        if errors:
            raise errors[0]

    def equal(self, first: str, second: str) -> bool:
        """Whether two tensors hold the same values."""
        a, b = self._arrays[first], self._arrays[second]
        if a.shape != b.shape or not a.ndim:
            return False
        if a.dtype == b.dtype:  # bytes compare much faster than 16-bit floats
            a, b = a.view(np.uint8), b.view(np.uint8)
        same = all(map(np.array_equal, _blocks(a), _blocks(b)))
        release(a)
        release(b)
        return same

    def copy(self, name: str, shape: tuple[int, ...]) -> Array:
        """The tensor in its stored dtype, in memory of its own."""
        return self.claim(name, shape).copy()

    def quantized(self, name: str, shape: tuple[int, ...]) -> Array:
        """The bytes of a quantised matrix, as a view of the file."""
        array = self._find(name, shape)
        if array.dtype != np.uint8:
            raise CheckpointError(f"{self.source}: tensor {name!r} is {array.dtype}, not uint8; save the model again")
        return array

    def divide(self, name: str, pieces: Mapping[str, Array]) -> None:
        """Put these pieces in the place of a tensor that has been claimed."""
        if twice := next(filter(self.__contains__, pieces), None):
            raise CheckpointError(f"{self.source} holds tensor {twice!r} by itself and in {name!r}; save it again")
        del self._arrays[name]
        self._arrays |= pieces
        self._unread |= pieces.keys()

    def unread(self) -> dict[str, Array]:
        """The tensors not yet taken or ignored."""
        return {name: array for name, array in self._arrays.items() if name in self._unread}

    def stored_dtype(self, name: str) -> str:
        """The name of the tensor's dtype, or nothing if there is no such tensor."""
        return self._arrays[name].dtype.name if name in self._arrays else ""

    def mostly(self, dtype: str) -> bool:
        """Whether most elements are stored in `dtype`."""
        return sum(x.size if x.dtype.name == dtype else -x.size for x in self._arrays.values()) > 0

    def claim(self, name: str, shape: tuple[int, ...]) -> Array:
        """A tensor of floats as it lies in the file, where it may be misaligned."""
        array = self._find(name, shape)
        if array.dtype.kind in "iub":
            raise UnsupportedError(f"{self.source}: tensor {name!r} is {array.dtype}; use an unquantised checkpoint")
        return array

    def _find(self, name: str, shape: tuple[int, ...]) -> Array:
        array = self._arrays.get(name)
        if array is None or array.shape != shape:
            self._refuse_undeclared_method()
        if array is None:
            raise CheckpointError(
                f"{self.source} has no tensor {name!r}, which {self.settings_name} calls for; "
                "check that both belong to the same model"
            )
        if array.shape != shape:
            raise CheckpointError(
                f"{self.source}: tensor {name!r} has shape {array.shape}, but {self.settings_name} implies {shape}; "
                "check that both belong to the same model"
            )
        self._unread.discard(name)
        return array

    def _refuse_undeclared_method(self) -> None:
        """MLX and early AutoGPTQ, for two, describe their weights somewhere else than transformers does."""
        parts = (name for name in self._arrays if name.endswith(_QUANTIZED_PARTS))
        if not self.quantized_by and (part := next(parts, None)):
            raise UnsupportedError(
                f"{self.source} holds {part!r:.200}, so it is quantised, but config.json has no 'quantization_config' "
                "that says how; add the settings there with their 'quant_method', or load the original with quantize"
            )

    def convert(self, name: str, array: Array, dtype: str) -> Array:
        """`array`, which was made from the tensor `name`, in `dtype`, whose range must hold it."""
        if dtype == "float16" and array.dtype.name == "bfloat16":
            array = array.astype(np.float32)  # only NumPy's own casts report overflow
        try:
            with np.errstate(all="ignore", over="raise"):
                return np.require(array, dtypes.NUMPY[dtype], ["C", "A"])
        except FloatingPointError:
            raise UnsupportedError(
                f"{self.source}: tensor {name!r} has values too large for {dtype}; use a dtype with a wider range"
            ) from None

    def ignore(self, *prefixes: str, suffixes: tuple[str, ...] = ()) -> None:
        """Excuse the tensors whose names start with any of `prefixes`, or end with any of `suffixes`."""
        self._unread = {name for name in self._unread if not (name.startswith(prefixes) or name.endswith(suffixes))}

    def finish(self) -> None:
        """Refuse tensors that were neither taken nor ignored, since the model may have needed them."""
        if self._unread:
            first, *others = sorted(self._unread)
            more = f" and {len(others)} more" if others else ""
            raise CheckpointError(
                f"{self.source} holds tensor {first!r:.200}{more}, which the model in {self.settings_name} "
                "does not use; the files belong to different models, or to a custom architecture"
            )
