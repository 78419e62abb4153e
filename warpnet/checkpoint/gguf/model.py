"""A GGUF file, seen as the folder that it was converted from."""

import json
from copy import copy
from pathlib import Path
from typing import Any

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.folder import Checkpoint
from warpnet.checkpoint.gguf import embedders, reranker, settings
from warpnet.checkpoint.gguf.container import map_model
from warpnet.checkpoint.gguf.weights import GgufWeights
from warpnet.checkpoint.keys import warn
from warpnet.checkpoint.weights import Weights


class GgufCheckpoint(Checkpoint):
    """`folder` is the file. Its settings stand in for JSON files, and its metadata also describes the tokenizer."""

    is_gguf = True

    def __init__(self, path: Path, commit: str | None = None) -> None:
        super().__init__(path, commit)
        metadata, self._tensors = map_model(path)
        config = settings.model_config(metadata, self._tensors)
        own = settings.section(metadata, metadata.text("general.architecture") + ".")
        if config.get("use_bidirectional_attention") and "dense_2.weight" not in self._tensors:
            warn(f"{path} lacks EmbeddingGemma's Dense modules, so its vectors are not the original model's")
        self._files = {
            "config.json": config,
            "generation_config.json": settings.generation_config(metadata, config["vocab_size"]),
            "tokenizer_config.json": settings.tokenizer_config(metadata),
        }
        if own.values.get("pooling_type") == reranker.POOLING_TYPE:
            self._files |= reranker.files(metadata, own, config)
            self._tensors = reranker.with_one_label(str(path), self._tensors)
        else:
            self._files |= embedders.module_files(own, config["hidden_size"], self._tensors)
        self._untaken = [metadata]  # a list, which the copies that `subfolder` makes share

    def take_metadata(self) -> Config:
        """It is kept only until first taken, since a vocabulary takes tens of megabytes as Python's strings."""
        try:
            return self._untaken.pop()
        except IndexError:
            return map_model(self.folder)[0]

    def path(self, name: str) -> Path:
        return self.folder

    def has(self, name: str) -> bool:
        return name in self._files

    def read_text(self, name: str) -> str | None:
        return json.dumps(self._files[name]) if self.has(name) else None

    def read_json(self, name: str) -> Any:
        return self._files.get(name)

    def read_config(self, name: str) -> Config | None:
        return Config(self._files[name], str(self.folder)) if self.has(name) else None

    def subfolder(self, name: str) -> Checkpoint:
        if not name:
            return self
        module, prefix = copy(self), f"{name}/"
        module._files = {key.removeprefix(prefix): self._files[key] for key in self._files if key.startswith(prefix)}
        module._tensors = {"linear.weight": tensor} if (tensor := self._tensors.get(f"{name}.weight")) else {}
        vars(module).pop("config", None)
        return module

    def weights(self, prefixes: tuple[str, ...] = ()) -> Weights:
        modules = [f"{name}.weight" for name in embedders.DENSE_FOLDERS if self.has(f"{name}/config.json")]
        tensors = {name: tensor for name, tensor in self._tensors.items() if name not in modules}
        return GgufWeights(self.folder, self.config, tensors)
