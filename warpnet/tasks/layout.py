"""What sentence-transformers' files say about a folder. A plain transformers folder gets that library's defaults."""

import warnings
from typing import NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.keys import KeyTable, check_model_config, warn
from warpnet.checkpoint.manifest import ADAPTER_FILE, SETTINGS_FILES
from warpnet.errors import CheckpointError, InputError, InputTypeError, UnsupportedError, WarpNetWarning

# config_sentence_transformers.json
SAVED_KEYS = KeyTable(
    applied=("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    harmless=("similarity_fn_name", "requirements", "keep_in_fp32_modules"),
)
_NEED_MODULES = ("default_prompt_name", "truncate_dim", "activation_fn")
# The keys of sentence_bert_config.json that hold options for transformers, and those options that may appear there.
_OPTION_KEYS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_ALLOWED_OPTIONS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "model_max_length", "use_fast"}
# sentence_bert_config.json
TRANSFORMER_KEYS = KeyTable(
    applied=(
        *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
        *("processing_kwargs", *_OPTION_KEYS),
    ),
    harmless=("unpad_inputs", "backend"),
    refused=dict.fromkeys(
        ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
        "it changes how inputs are tokenised",
    ),
)
_POOLING_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_FEATURES = ("module_input_name", "module_output_name")
# The config.json of each kind of module that may follow the transformer.
MODULE_KEYS = {
    "Pooling": KeyTable(
        applied=(
            *("embedding_dimension", "word_embedding_dimension", "include_prompt", "pooling_mode"),
            *(f"pooling_mode_{flag}" for flag in _POOLING_FLAGS),
        )
    ),
    "Dense": KeyTable(
        applied=("in_features", "out_features", "bias", "activation_function", "use_residual", *_FEATURES),
        harmless=("init_weight", "init_bias"),
    ),
    "LayerNorm": KeyTable(harmless=("dimension",)),
    "Normalize": KeyTable(applied=_FEATURES),
    "Dropout": KeyTable(harmless=("dropout",)),
    "LogitScore": KeyTable(applied=("true_token_id", "false_token_id", "module_input_name")),
    "SpladePooling": KeyTable(
        applied=("pooling_strategy", "activation_function"),
        harmless=("embedding_dimension", "word_embedding_dimension", "chunk_size"),
    ),
}
# Each task of the transformer module, with the model's output that it takes and the name that it passes it on under.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_SPARSE_TASKS = {"fill-mask": ("logits", "token_embeddings")}


class Layout(NamedTuple):
    """A model's parts."""

    transformer: Checkpoint
    modules: list[tuple[str, Checkpoint]]
    """The class name and folder of each module after the transformer."""
    settings: Config
    """The transformer module's, from sentence_bert_config.json."""
    saved: Config
    """The whole model's, from config_sentence_transformers.json."""
    lists_modules: bool
    """Whether sentence-transformers saved the folder, with a modules.json."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Layout":
        """The layout of a folder, unless it calls for something that WarpNet would compute differently."""
        saved = optional_config(checkpoint, "config_sentence_transformers.json")
        SAVED_KEYS.check(saved)
        if checkpoint.has("modules.json"):
            (_, transformer), *modules = _read_modules(checkpoint)
            settings = optional_config(transformer, next(filter(transformer.has, SETTINGS_FILES), SETTINGS_FILES[0]))
            layout = cls(transformer, modules, settings, saved, lists_modules=True)
            _check_transformer_module(settings, _SPARSE_TASKS if layout.is_sparse else _TASKS)
        else:
            if checkpoint.has("1_Pooling"):
                message = f"{checkpoint.path('modules.json')} is missing, so 1_Pooling and any later module are ignored"
                warnings.warn(f"{message}; download or save the model again", WarpNetWarning, stacklevel=4)
            elif stated := [key for key in _NEED_MODULES if saved.values.get(key)]:
                warn(
                    f"{saved.source} sets {', '.join(stated)}, which WarpNet applies, but sentence-transformers does "
                    "not, since the folder has no modules.json; download or save the model again"
                )
            layout = cls(checkpoint, [], Config({}, SETTINGS_FILES[0]), saved, lists_modules=False)
        kinds = ("SparseEncoder",) if layout.is_sparse else ("SentenceTransformer", "CrossEncoder")
        saved.choice("model_type", kinds, kinds[0])
        check_model_config(layout.transformer.config)
        if layout.transformer.has(ADAPTER_FILE):
            raise UnsupportedError(
                f"{layout.transformer.folder} has an adapter, but only one at the top of a model's folder is merged; "
                "merge it with peft's merge_and_unload, or save the model again with a recent sentence-transformers"
            )
        for kind, folder in layout.modules:
            MODULE_KEYS[kind].check(optional_config(folder, "config.json"))
        return layout

    @property
    def is_sparse(self) -> bool:
        """Whether the model is SPLADE: a masked-language head's logits, pooled."""
        return [kind for kind, _ in self.modules] == ["SpladePooling"]

    def max_length(self, tokenizer_settings: Config, positions: int) -> int:
        """The most tokens that a text keeps."""
        for key in ("tokenizer_args", "processor_kwargs"):
            if "model_max_length" in (options := self.settings.section(key)):
                return min(options.integer("model_max_length"), positions)
        if "max_seq_length" in self.settings:
            return min(self.settings.integer("max_seq_length"), positions)
        key = "model_max_length" if "model_max_length" in tokenizer_settings.values else "max_len"
        return int(min(tokenizer_settings.number(key, positions, minimum=1), positions))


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
        """`prompt` if it is given, else the prompt called `name`, else the default."""
        if prompt is None and name is None:
            return self.default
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
    supported = ("Transformer", "MLMTransformer", *MODULE_KEYS)
    modules = []
    for entry in (Config(item, f"a module in {source}") for item in listed):
        package, _, kind = entry.text("type").rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or kind not in supported:
            raise entry.unsupported("type", f"it runs sentence-transformers' {', '.join(supported)}")
        modules.append((kind, checkpoint.subfolder(entry.text("path", ""))))
    kinds = [kind for kind, _ in modules]
    if {"MLMTransformer", "SpladePooling"} & set(kinds):
        if kinds[0] in ("Transformer", "MLMTransformer") and kinds[1:] == ["SpladePooling"]:
            return modules
        raise UnsupportedError(f"{source} lists {', '.join(kinds)}; SPLADE is a transformer and one SpladePooling")
    if kinds[0] != "Transformer" or kinds.count("Transformer") > 1 or kinds.count("Pooling") > 1:
        raise UnsupportedError(
            f"{source} lists {', '.join(kinds)}; WarpNet needs one Transformer first, and one Pooling"
        )
    return modules


def _check_transformer_module(settings: Config, tasks: dict[str, tuple[str, str]]) -> None:
    TRANSFORMER_KEYS.check(settings)
    taken, passed_on = tasks[settings.choice("transformer_task", tasks, next(iter(tasks)))]
    modalities = settings.section("modality_config")
    for name in modalities.values:
        if name not in ("text", "image", "message"):
            raise modalities.unsupported(name, "it takes texts or images")
        modalities.section(name).choice("method", ("forward",), "forward")
        modalities.section(name).choice("method_output_name", (taken,), taken)
    if modalities.values:
        settings.choice("module_output_name", (passed_on,), passed_on)
    processing = settings.section("processing_kwargs")
    for key, value in processing.values.items():
        if value and key != "chat_template":
            raise processing.unsupported(key, "it changes how inputs are prepared")
    for options in map(settings.section, _OPTION_KEYS):
        for key in options.values.keys() - _ALLOWED_OPTIONS:
            raise options.unsupported(key, "save the setting in config.json or tokenizer_config.json instead")
