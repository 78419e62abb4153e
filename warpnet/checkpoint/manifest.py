"""Which of a repository's files a model needs. Many also hold pickled and ONNX copies, several times the size."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.files import read_json, relative_name
from warpnet.checkpoint.weights import INDEX_FILE, SINGLE_FILE, shard_names
from warpnet.errors import UnsupportedError

ADAPTER_FILE = "adapter_config.json"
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
GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "DoubleHeadsModel")
GENERATION_FILES = ("generation_config.json",)
# The chat templates that are ever chosen, by name. Where two files have one name, the later wins.
TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *TEMPLATE_FILES)
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt")
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")


def adapter_error(folder: Path) -> UnsupportedError:
    """The error for an adapter beside full weights, to which transformers would add it."""
    return UnsupportedError(
        f"{folder} has an adapter ({ADAPTER_FILE}) beside its weights, which WarpNet does not apply; merge it with "
        f"peft's merge_and_unload and save to a new folder, or delete {ADAPTER_FILE} if the weights include it"
    )


class Manifest(NamedTuple):
    """Asks `fetch` to put each file that loading may read in `folder`; it answers whether the file is there.

    `vet` sees the model's config before any weights are asked for.
    """

    folder: Path
    fetch: Callable[[str], bool]
    vet: Callable[[Config], object] | None = None

    def gather(self) -> str | None:
        """Fetch the files. If a required one is missing, stop there and return its name."""
        modules = self._modules() if self.fetch("modules.json") else []
        self.fetch("config_sentence_transformers.json")
        for kind, prefix in modules or [("Transformer", "")]:
            if not self.fetch(f"{prefix}config.json") and kind in (*_WITH_WEIGHTS, "Pooling"):
                return f"{prefix}config.json"
            if kind == "Transformer":
                config = Config.read(self.folder / prefix / "config.json")
                if self.vet:
                    self.vet(config)
                if self.fetch(prefix + ADAPTER_FILE):
                    raise adapter_error(self.folder / prefix)
                self._preprocessing(prefix, images="patch_size" in config)
                if any(name.endswith(GENERATING_CLASSES) for name in config.texts("architectures")):
                    for name in GENERATION_FILES:
                        self.fetch(prefix + name)
                if modules:
                    self._first(prefix, *SETTINGS_FILES)
            if kind in _WITH_WEIGHTS and (missing := self._weights(prefix)):
                return missing
        return None

    def _first(self, prefix: str, *names: str) -> str | None:
        return next((name for name in names if self.fetch(prefix + name)), None)

    def _modules(self) -> list[tuple[str, str]]:
        """The class name and folder prefix of each module. A malformed list is reported later, on loading."""
        path = self.folder / "modules.json"
        listed, modules = read_json(path), []
        for module in listed if isinstance(listed, list) else []:
            if isinstance(module, dict):
                folder = relative_name(module.get("path") or "", path)
                modules.append((str(module.get("type")).rpartition(".")[2], folder and f"{folder}/"))
        return modules

    def _preprocessing(self, prefix: str, *, images: bool) -> None:
        names = list(_IMAGE_FILES if images else _TOKENIZER_FILES)
        if not images and not self.fetch(f"{prefix}tokenizer.json"):
            names += _VOCABULARY_FILES
        for name in names:
            self.fetch(prefix + name)

    def _weights(self, prefix: str) -> str | None:
        found = self._first(prefix, SINGLE_FILE, INDEX_FILE)
        if found != INDEX_FILE:
            return None if found else prefix + SINGLE_FILE
        shards = sorted(set(shard_names(self.folder / prefix / INDEX_FILE).values()))
        return next((prefix + shard for shard in shards if not self.fetch(prefix + shard)), None)
