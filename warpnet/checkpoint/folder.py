"""A model's folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from warpnet.checkpoint import files, hub
from warpnet.checkpoint.config import Config
from warpnet.checkpoint.weights import Weights, no_weights
from warpnet.errors import InputError, InputTypeError, MissingFileError

FP8_FORMATS = ("float-quantized", "naive-quantized")  # of compressed-tensors


class Checkpoint:
    """The files of one model. Names of files are relative to `folder`, and may not leave it."""

    is_gguf = False
    """Whether a GGUF file takes the folder's place."""

    def __init__(self, folder: Path, commit: str | None = None) -> None:
        self.folder = folder
        self.commit = commit
        """Set if the files came from the hub."""

    @classmethod
    def open(
        cls,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        *,
        vet: Callable[[Config], object] | None = None,
    ) -> Checkpoint:
        """A local folder or GGUF file, or else a hub repository, which is downloaded unless it is in the cache.

        `vet` may refuse a repository by its config, which saves downloading weights that could not be used.
        """
        if not isinstance(name_or_folder, str | os.PathLike) or name_or_folder == "":
            raise InputTypeError(f"a model is named by a hub name or a folder's path, got {name_or_folder!r:.60}")
        path = Path(os.path.expanduser(name_or_folder))
        if os.path.exists(path):
            kind = "folder" if os.path.isdir(path) else "file"
            if revision is not None:
                raise InputError(f"{path} is a local {kind}, so it has no revision {revision!r}; leave revision out")
            if kind == "file" and not _is_gguf(path):
                raise InputError(f"{path} is a file; give the folder that holds config.json and the weights")
            return cls(path.absolute()) if kind == "folder" else _open_gguf(path.absolute())
        name, colon, choice = str(name_or_folder).partition(":")
        if isinstance(name_or_folder, str) and choice and "/" in name and hub.is_repository_name(name):
            return _open_gguf(*hub.gguf_file(name, choice, revision))
        if path.suffix == ".gguf":
            raise MissingFileError(f"{name_or_folder} does not exist; a file on the hub is named 'owner/model:TYPE'")
        if not isinstance(name_or_folder, str) or colon or not hub.is_repository_name(name):
            raise MissingFileError(f"{name_or_folder} is neither a folder nor a hub name such as 'owner/model'")
        folder = hub.snapshot(name, revision, vet)
        return cls(folder, folder.name)

    @cached_property
    def config(self) -> Config:
        """The settings in config.json."""
        if config := self.read_config("config.json"):
            return config
        if self.has("adapter_config.json"):
            raise no_weights(self.folder, ["adapter_config.json"])
        if others := [file.name for file in self.folder.glob("*.gguf")]:
            raise no_weights(self.folder, others)
        raise MissingFileError(f"{self.folder} has no config.json; give a folder that `save_pretrained` wrote")

    def path(self, name: str) -> Path:
        """Where the file `name` would be."""
        return self.folder / files.relative_name(name, f"a file in {self.folder}")

    def has(self, name: str) -> bool:
        """Whether the file is there. A broken link counts, so that reading it fails instead of skipping it."""
        return os.path.lexists(self.path(name))

    def read_text(self, name: str) -> str | None:
        """The text of a file, or None if there is no such file."""
        return files.read_text(self.path(name)) if self.has(name) else None

    def read_json(self, name: str) -> Any:
        """The value in a JSON file, or None if there is no such file."""
        return files.read_json(self.path(name)) if self.has(name) else None

    def read_config(self, name: str) -> Config | None:
        """The settings in a JSON file, or None if there is no such file."""
        return Config.read(self.path(name)) if self.has(name) else None

    def subfolder(self, name: str) -> Checkpoint:
        """The files of a module such as `2_Dense`; an empty name is this folder."""
        path = self.path(name)
        return self if path == self.folder else Checkpoint(path)

    def weights(self, prefixes: tuple[str, ...] = ()) -> Weights:
        """The folder's tensors, named without any of `prefixes`."""
        if self.has("config.json") and is_fp8(self.config):
            from warpnet.checkpoint.foreign_fp8 import Fp8Weights

            return Fp8Weights(self.folder, self.config, prefixes)
        if self.has("config.json") and is_mxfp4(self.config):
            from warpnet.checkpoint.mxfp4 import mxfp4_weights

            return mxfp4_weights(self.folder, prefixes)
        if self.has("config.json") and is_foreign(self.config):
            from warpnet.checkpoint.foreign import foreign_weights

            return foreign_weights(self.folder, self.config, prefixes)
        return Weights(self.folder, prefixes)


def is_foreign(config: Config) -> bool:
    """Whether another program quantised the weights, by a method that WarpNet reads."""
    method = config.section("quantization_config").text("quant_method", "")
    return method.lower() in ("gptq", "awq", "compressed-tensors", "fp8", "mxfp4")


def is_fp8(config: Config) -> bool:
    """Whether that method stores floats."""
    own = config.section("quantization_config")
    method = own.text("quant_method", "").lower()
    return method == "fp8" or (method == "compressed-tensors" and own.text("format", "") in FP8_FORMATS)


def is_mxfp4(config: Config) -> bool:
    """Whether that method is gpt-oss's."""
    return config.section("quantization_config").text("quant_method", "").lower() == "mxfp4"


def _is_gguf(path: Path) -> bool:
    """Ollama, for one, keeps such files under names with no suffix."""
    if path.suffix == ".gguf" or not path.is_file():
        return path.suffix == ".gguf"
    with files.opened(path) as (file, _):
        return file.read(4) == b"GGUF"


def _open_gguf(path: Path, commit: str | None = None) -> Checkpoint:
    from warpnet.checkpoint.gguf.model import GgufCheckpoint

    return GgufCheckpoint(path, commit)
