"""Which of a repository's files a model needs. Many also hold pickled and ONNX copies, several times the size."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.files import read_json, relative_name
from warpnet.checkpoint.weights import INDEX_FILE, SINGLE_FILE, shard_names

ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A model loads without any of these files, but may then give other results.
RESULT_CHANGING_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "generation_config.json",
)
SETTINGS_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_WITH_WEIGHTS = ("Transformer", "Dense", "LayerNorm")
GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "DoubleHeadsModel", "ForConditionalGeneration")
GENERATION_FILES = ("generation_config.json",)
# The chat templates that are ever chosen, by name. Where two files have one name, the later wins.
TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *TEMPLATE_FILES)
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Manifest(NamedTuple):
    """Asks `fetch` to put each file that loading may read in `folder`; it answers whether the file is there.

    `vet` sees the model's config before any weights are asked for.
    """

    folder: Path
    fetch: Callable[[str], bool]
    vet: Callable[[Config], object] | None = None
    locate: Callable[[str], Path] | None = None
    """Where a file is, if not all are in `folder`."""

    def gather(self) -> str | None:
        """Fetch the files. If a required one is missing, stop there and return its name."""
        modules = self._modules() if self.fetch("modules.json") else []
        self.fetch("config_sentence_transformers.json")
        for kind, prefix in modules or [("Transformer", "")]:
            if kind == "Transformer" and self.fetch(prefix + ADAPTER_FILE):
                if missing := self._adapter(prefix):
                    return missing
                continue
            if not self.fetch(f"{prefix}config.json") and kind in (*_WITH_WEIGHTS, "Pooling", "SpladePooling"):
                return f"{prefix}config.json"
            if kind == "Transformer":
                config = Config.read(self._path(f"{prefix}config.json"))
                if self.vet:
                    self.vet(config)
                self._preprocessing(prefix, images="patch_size" in config or config.text("model_type", "") == "resnet")
                if config.text("model_type", "") in ("clip", "siglip"):
                    self._preprocessing(prefix, images=True)
                if any(name.endswith(GENERATING_CLASSES) for name in config.texts("architectures")):
                    for name in GENERATION_FILES:
                        self.fetch(prefix + name)
                if config.text("model_type", "") == "whisper":
                    for name in (*GENERATION_FILES, *_PROCESSOR_FILES):
                        self.fetch(prefix + name)
                if modules:
                    self._first(prefix, *SETTINGS_FILES)
            if kind in _WITH_WEIGHTS and (missing := self._weights(prefix)):
                return missing
        return None

    def _adapter(self, prefix: str) -> str | None:
        """An adapter's folder may hold any of a model's files, and its base model has the rest."""
        if not self.fetch(prefix + ADAPTER_WEIGHTS):
            return prefix + ADAPTER_WEIGHTS
        if self.fetch(f"{prefix}config.json") and self.vet:
            self.vet(Config.read(self._path(f"{prefix}config.json")))
        self._preprocessing(prefix, images=False)
        for name in (*_PROCESSOR_FILES, *GENERATION_FILES, SETTINGS_FILES[0]):
            self.fetch(prefix + name)
        missing = self._weights(prefix)
        return None if missing == prefix + SINGLE_FILE else missing

    def _path(self, name: str) -> Path:
        return self.locate(name) if self.locate else self.folder / name

    def _first(self, prefix: str, *names: str) -> str | None:
        return next((name for name in names if self.fetch(prefix + name)), None)

    def _modules(self) -> list[tuple[str, str]]:
        """The class name and folder prefix of each module. A malformed list is reported later, on loading."""
        path = self._path("modules.json")
        listed, modules = read_json(path), []
        for module in listed if isinstance(listed, list) else []:
            if isinstance(module, dict):
                folder = relative_name(module.get("path") or "", path)
                kind = str(module.get("type")).rpartition(".")[2].replace("MLMTransformer", "Transformer")
                modules.append((kind, folder and f"{folder}/"))
        return modules

    def _preprocessing(self, prefix: str, *, images: bool) -> None:
        names = list(_PROCESSOR_FILES if images else TOKENIZER_FILES)
        if not images and not self.fetch(f"{prefix}tokenizer.json"):
            names += VOCABULARY_FILES
        for name in names:
            self.fetch(prefix + name)

    def _weights(self, prefix: str) -> str | None:
        found = self._first(prefix, SINGLE_FILE, INDEX_FILE)
        if found != INDEX_FILE:
            return None if found else prefix + SINGLE_FILE
        shards = sorted(set(shard_names(self.folder / prefix / INDEX_FILE).values()))
        return next((prefix + shard for shard in shards if not self.fetch(prefix + shard)), None)
