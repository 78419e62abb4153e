"""A base model and a LoRA adapter, read as one checkpoint whose tensors are merged as they are asked for."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from warpnet.checkpoint.adapted_names import stored_updates
from warpnet.checkpoint.config import Config
from warpnet.checkpoint.folder import Checkpoint
from warpnet.checkpoint.lora import Lora
from warpnet.checkpoint.manifest import ADAPTER_FILE, GENERATING_CLASSES, TOKENIZER_FILES, VOCABULARY_FILES
from warpnet.checkpoint.weights import INDEX_FILE, SINGLE_FILE, Weights, plain_name
from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError, InputError, MissingFileError, UnsupportedError

_QUANTIZED = "quantization_config"
_LM_HEAD = "lm_head.weight"
_DECODER_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")
_EMBEDDINGS = (*_DECODER_EMBEDDINGS, "word_embeddings.weight", "tok_embeddings.weight")
_CLASSIFIERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_VOCABULARIES = ("tokenizer.json", *VOCABULARY_FILES)
# Each `task_type`, and how the name of its class ends if the adapter brings the head.
_TASKS = {
    "CAUSAL_LM": "",
    "FEATURE_EXTRACTION": "",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def with_adapter(model: Checkpoint, adapter: Checkpoint | None, vet: Callable[[Config], object]) -> Checkpoint:
    """`model` with `adapter`, or with its own. A folder that holds only an adapter names its base, which `vet` sees."""
    if adapter and not adapter.has(ADAPTER_FILE):
        raise MissingFileError(f"{adapter.folder} has no {ADAPTER_FILE}; give a folder that peft saved an adapter to")
    if adapter and model.has(ADAPTER_FILE) and adapter.folder != model.folder:
        raise InputError(f"{model.folder} has an adapter of its own, and only one is merged; name its base model")
    adapter = adapter or model
    lora = Lora(adapter)
    if model.has(ADAPTER_FILE) and not any(map(model.has, (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin"))):
        model = _named_base(lora.config, vet)
    if model.is_gguf:
        raise UnsupportedError(f"{model.folder} is a GGUF file, which takes no adapter; load the original checkpoint")
    if _QUANTIZED in model.config:
        raise model.config.unsupported(
            _QUANTIZED, "an adapter is merged into unquantised weights, so load the original with adapter and quantize"
        )
    return AdaptedCheckpoint(model, adapter, lora)


def _named_base(settings: Config, vet: Callable[[Config], object]) -> Checkpoint:
    key, cure = "base_model_name_or_path", "load the base model, and give this folder as its adapter"
    if not (name := settings.text(key, "")):
        raise MissingFileError(f"{settings.source} names no base model in {key!r}, and none is beside it; {cure}")
    try:
        base = Checkpoint.open(name, settings.text("revision", "") or None, vet=vet)
    except MissingFileError as error:
        raise MissingFileError(f"{settings.source} names a base model, but {error}. Or {cure}") from error
    if base.has(ADAPTER_FILE):
        raise settings.unsupported(key, "that is an adapter too, and only one is merged")
    return base


class AdaptedCheckpoint(Checkpoint):
    """Each file is the adapter's if it has one, and otherwise the base model's."""

    def __init__(self, base: Checkpoint, adapter: Checkpoint, lora: Lora) -> None:
        super().__init__(base.folder)
        self._base, self._adapter, self._lora = base, adapter, lora
        self._head = _TASKS[lora.config.choice("task_type", _TASKS, "FEATURE_EXTRACTION")]

    @cached_property
    def config(self) -> Config:
        """The base model's settings, with the head and the vocabulary that the adapter brings."""
        stored, lora = Config.read(self.path("config.json")), self._lora
        values: dict[str, Any] = {key: value for key, value in stored.values.items() if key != _QUANTIZED}
        trained = lora.config.section("auto_mapping").text("base_model_class", "")
        if self._head:
            family = re.sub(r"(For[A-Z].*|(LMHead)?Model)$", "", "".join(stored.texts("architectures")[:1]))
            values["architectures"] = [family + self._head]
        elif trained.endswith("Classification"):
            values["architectures"] = [trained]
        for name, array in lora.replacements.items():
            if name.endswith(_EMBEDDINGS) and "text_config" in stored:
                values["text_config"] = stored.section("text_config").values | {"vocab_size": len(array)}
            elif name.endswith(_EMBEDDINGS):
                values["vocab_size"] = len(array)
            if name in _CLASSIFIERS and len(array) != len(stored.section("id2label").values):
                values |= {"id2label": None, "num_labels": len(array)}
        if self._changes_vocabulary:
            values["tie_word_embeddings"] = False
        return Config(values, stored.source)

    def path(self, name: str) -> Path:
        return self._holder(name).path(name)

    def has(self, name: str) -> bool:
        return name != ADAPTER_FILE and super().has(name)

    def subfolder(self, name: str) -> Checkpoint:
        holder = self._holder("modules.json")
        folder = holder.subfolder(name)
        if folder is not holder and folder.has("config.json") and "model_type" in folder.config:
            raise UnsupportedError(
                f"{holder.folder} keeps its transformer in {name}, where no adapter is merged; "
                "save it again with a recent sentence-transformers"
            )
        return self if folder is holder else folder

    def weights(self, prefixes: tuple[str, ...] = ()) -> Weights:
        weights, classes = MergedWeights(self._base.folder, prefixes), self.config.texts("architectures")
        tied = self._base.config.flag("tie_word_embeddings", _LM_HEAD not in weights)
        generates = not classes or any(name.endswith(GENERATING_CLASSES) for name in classes)
        if self._head:
            weights.remove(_LM_HEAD)
        elif tied and generates and self._changes_vocabulary:
            weights.untie(self._lora)
        weights.merge(self._lora, self.config)
        return weights

    @property
    def _changes_vocabulary(self) -> bool:
        names = *self._lora.updates, *self._lora.replacements
        return any(name.endswith((*_DECODER_EMBEDDINGS, _LM_HEAD)) for name in names)

    def _holder(self, name: str) -> Checkpoint:
        """A tokenizer's files belong together, as do the modules in subfolders with their list."""
        if name in (SINGLE_FILE, INDEX_FILE):
            return self._base
        adapter = self._adapter
        if name in (*_VOCABULARIES, *TOKENIZER_FILES):
            return adapter if adapter.has(name) or any(map(adapter.has, _VOCABULARIES)) else self._base
        return adapter if adapter.has("modules.json" if "/" in name else name) else self._base


class MergedWeights(Weights):
    """Adds an adapter's update to a matrix each time that it is claimed, so the merged ones do not pile up."""

    def merge(self, lora: Lora, config: Config) -> None:
        """Put in the adapter's whole tensors, and note its updates."""
        whole = {plain_name(name, self._prefixes): array for name, array in lora.replacements.items()}
        self._lora = lora
        updates = {plain_name(name, self._prefixes): update for name, update in lora.updates.items()}
        self._updates = stored_updates(lora, updates, config, self)
        self._arrays |= whole
        self._unread |= {*whole, *self._updates}
        self.computed = {*whole, *self._updates}

    def untie(self, lora: Lora) -> None:
        """Make two tensors of the token embedding and the LM head, since peft updates only the one that it wraps."""
        pair = next((name for name in _DECODER_EMBEDDINGS if name in self), _LM_HEAD), _LM_HEAD
        shared, copied = self._arrays.get(pair[0]), tuple(lora.config.texts("modules_to_save"))
        for name, array in lora.replacements.items():
            if name.endswith(pair) and not name.removesuffix(".weight").endswith(copied):
                shared = array
        changed = [own for own in pair if any(name.endswith(own) for name in (*lora.updates, *lora.replacements))]
        if len(changed) == 1 and lora.config.flag("ensure_weight_tying", False):
            raise lora.config.unsupported("ensure_weight_tying", f"the adapter changes only {changed[0]!r}")
        if shared is not None:
            self._arrays |= dict.fromkeys(pair, shared)
            self._unread |= set(pair)

    def remove(self, name: str) -> None:
        """Forget a tensor, if it is there."""
        self._arrays.pop(name, None)
        self._unread.discard(name)

    def claim(self, name: str, shape: tuple[int, ...]) -> Array:
        stored, updates = super().claim(name, shape), self._updates.get(name)
        if updates is None:
            return stored
        runs = []
        for rows, update in zip(np.array_split(stored, len(updates)), updates, strict=True):
            if update and update.shape != rows.shape:
                raise self._mismatch(f"{name!r} as {update.shape}, but it is {rows.shape}")
            runs.append(update.added_to(rows) if update else rows.astype(np.float32))
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def finish(self) -> None:
        if unused := sorted(self._unread & self._updates.keys()):
            raise self._mismatch(f"{unused[0]!r}, but there is no such tensor")
        super().finish()

    def _mismatch(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self._lora.source} updates {fault} in {self.source}; check that the adapter was made for this model"
        )
