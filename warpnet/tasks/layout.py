"""What sentence-transformers' files say about a folder. A plain transformers folder gets that library's defaults."""

import warnings
from dataclasses import dataclass

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.manifest import SETTINGS_FILES
from warpnet.errors import CheckpointError, InputError, InputTypeError, UnsupportedError, WarpNetWarning

_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_TASKS = ("feature-extraction", "sequence-classification", "text-generation")
_METHOD_OUTPUTS = ("last_hidden_state", "logits")
# Options passed on to transformers that leave the answer alone, or that `Layout` reads.
_HARMLESS_OPTIONS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "model_max_length", "use_fast"}
_OPTION_KEYS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")


@dataclass(frozen=True)
class Layout:
    """A model's parts."""

    transformer: Checkpoint
    modules: list[tuple[str, Checkpoint]]
    """The class name and folder of each module after the transformer."""
    settings: Config
    """The transformer module's, from sentence_bert_config.json."""
    saved: Config
    """The whole model's, from config_sentence_transformers.json."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Layout":
        """The layout of a folder, unless it calls for something that WarpNet would compute differently."""
        saved = optional_config(checkpoint, "config_sentence_transformers.json")
        saved.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer")
        if not checkpoint.has("modules.json"):
            if checkpoint.has("1_Pooling"):
                message = f"{checkpoint.path('modules.json')} is missing, so 1_Pooling and any later module are ignored"
                warnings.warn(f"{message}; download or save the model again", WarpNetWarning, stacklevel=4)
            return cls(checkpoint, [], Config({}, SETTINGS_FILES[0]), saved)
        (_, transformer), *modules = _read_modules(checkpoint)
        settings = optional_config(transformer, next(filter(transformer.has, SETTINGS_FILES), SETTINGS_FILES[0]))
        _refuse_variants(settings)
        return cls(transformer, modules, settings, saved)

    def max_length(self, tokenizer_settings: Config, positions: int) -> int:
        """The most tokens that a text keeps."""
        for key in ("tokenizer_args", "processor_kwargs"):
            if "model_max_length" in (options := self.settings.section(key)):
                return min(options.integer("model_max_length"), positions)
        if "max_seq_length" in self.settings:
            return min(self.settings.integer("max_seq_length"), positions)
        return int(min(tokenizer_settings.number("model_max_length", positions, minimum=1), positions))


class Prompts:
    """The texts that a checkpoint puts before its inputs."""

    def __init__(self, saved: Config) -> None:
        section = saved.section("prompts")
        self.by_name = {"query": "", "document": ""} | {name: section.text(name, "") for name in section.values}
        default = saved.text("default_prompt_name", "")
        if default and default not in self.by_name:
            raise saved.invalid("default_prompt_name", f"one of {', '.join(self.by_name)}")
        self.default = self.by_name.get(default, "")

    def choose(self, prompt: object, name: object) -> str:
        """`prompt` if it is given, else the prompt called `name`."""
        if prompt is not None:
            if not isinstance(prompt, str):
                raise InputTypeError(f"prompt must be a str, got {type(prompt).__name__}")
            return prompt
        if not isinstance(name, str) or name not in self.by_name:
            raise InputError(f"the model has no prompt named {name!r}; use one of {', '.join(self.by_name)}")
        return self.by_name[name]


def optional_config(checkpoint: Checkpoint, name: str) -> Config:
    """The settings in a file, which are empty if there is no such file."""
    return checkpoint.read_config(name) or Config({}, str(checkpoint.path(name)))


def _read_modules(checkpoint: Checkpoint) -> list[tuple[str, Checkpoint]]:
    source, listed = str(checkpoint.path("modules.json")), checkpoint.read_json("modules.json")
    if not isinstance(listed, list) or not listed:
        raise CheckpointError(f"{source} must hold a list of modules; download or save the model again")
    modules = []
    for entry in (Config(item, f"a module in {source}") for item in listed):
        package, _, kind = entry.text("type").rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or kind not in _MODULES:
            raise entry.unsupported("type", f"it runs sentence-transformers' {', '.join(_MODULES)}")
        modules.append((kind, checkpoint.subfolder(entry.text("path", ""))))
    kinds = [kind for kind, _ in modules]
    if kinds[0] != "Transformer" or kinds.count("Transformer") > 1 or kinds.count("Pooling") > 1:
        raise UnsupportedError(
            f"{source} lists {', '.join(kinds)}; WarpNet needs one Transformer first, and one Pooling"
        )
    return modules


def _refuse_variants(settings: Config) -> None:
    settings.choice("transformer_task", _TASKS, _TASKS[0])
    modalities = settings.section("modality_config")
    for name in modalities.values:
        if name not in ("text", "image"):
            raise modalities.unsupported(name, "it takes plain text or images, and applies no chat template to them")
        modalities.section(name).choice("method", ("forward",), "forward")
        modalities.section(name).choice("method_output_name", _METHOD_OUTPUTS, _METHOD_OUTPUTS[0])
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        if settings.values.get(key):
            raise settings.unsupported(key, "it changes how inputs are tokenised")
    for options in map(settings.section, _OPTION_KEYS):
        for key in options.values.keys() - _HARMLESS_OPTIONS:
            raise options.unsupported(key, "save the setting in config.json or tokenizer_config.json instead")
