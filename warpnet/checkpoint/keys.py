"""Accounts for every key of a settings file, so that none changes a result in transformers and is skipped here."""

import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

from warpnet.checkpoint.config import Config
from warpnet.errors import WarpNetWarning

_PER_LAYER_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
_USUAL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# Files of custom code that transformers has since adopted as its own class for that model type.
_ADOPTED_CODE = {
    "phi3": ("configuration_phi3", "modeling_phi3"),
    "new": ("configuration", "modeling"),
    "nomic_bert": ("configuration_hf_nomic_bert", "modeling_hf_nomic_bert"),
}
# Keys by which transformers shortens its cache of keys and values, even in the families whose layers ignore them.
_CACHE_LIMITS = {
    "sliding_window": ("gpt2", "granite", "granitemoe", "llama"),
    "attention_chunk_size": ("gpt2", "granite", "granitemoe", "llama", "ministral3", "mistral", "mixtral", "phi3"),
}


class KeyTable(NamedTuple):
    """The keys that transformers or sentence-transformers reads from one file, by what WarpNet does with them."""

    applied: Collection[str] = ()
    harmless: Collection[str] = ()
    """They change no result, or their library ignores them too."""
    refused: Mapping[str, str] = {}
    """Each with the advice for its error. Null, false and empty values ask for nothing, and pass."""

    def check(self, config: Config) -> None:
        """Raise for a refused key, and warn of those that the table lacks, which a newer library may read."""
        used = [key for key, value in config.values.items() if value]
        for key in used:
            if key in self.refused:
                raise config.unsupported(key, self.refused[key])
        known = {*self.applied, *self.harmless, *self.refused}
        if unknown := [key for key in config.values if key in config and key not in known and key[:1] != "_"]:
            names = ", ".join(map(repr, unknown))
            warn(f"{config.source} sets {names:.300}, which WarpNet does not know and so does not apply")


def warn(message: str) -> None:
    """Tell the user of something in a checkpoint that may change its results."""
    warnings.warn(message, WarpNetWarning, stacklevel=2)


def check_model_config(config: Config) -> None:
    """The keys of config.json that transformers reads whatever the family. Each family checks its own."""
    model_type = config.text("model_type", "")
    if config.values.get("configuration_files"):
        advice = "transformers would read one of those files instead; save the model again"
        raise config.unsupported("configuration_files", advice)
    for part in config, config.section("text_config"):
        if part.values.get("per_layer_config") and model_type not in _PER_LAYER_TYPES:
            raise part.unsupported("per_layer_config", "all of this family's layers take the same settings")
    if config.text("transformers_weights", _USUAL_WEIGHTS[0]) not in _USUAL_WEIGHTS:
        raise config.unsupported("transformers_weights", f"rename that file to {_USUAL_WEIGHTS[0]}, and remove the key")
    warn_of_custom_code(config, _ADOPTED_CODE.get(model_type, ()))
    for key, model_types in _CACHE_LIMITS.items():
        if model_type in model_types and key in config and _is_below_context(config, key):
            warn(
                f"{config.source} sets {key!r}, which {model_type}'s layers do not have, so WarpNet attends to every "
                "token; transformers forgets older ones as it generates. Remove the key, or correct 'model_type'"
            )


def _is_below_context(config: Config, key: str) -> bool:
    value, context = config.values[key], config.values.get(config.alias("max_position_embeddings", "n_positions"))
    return type(value) is int and value > 0 and (type(context) is not int or value < context)


def warn_of_custom_code(config: Config, adopted: Collection[str] = ()) -> None:
    """`auto_map` names classes in a checkpoint's own Python files, which WarpNet never runs."""
    named = config.values.get("auto_map")
    if isinstance(named, dict):
        modules = (str(path).rpartition("--")[2].partition(".")[0] for path in named.values())
        if all(module in adopted for module in modules):
            return
    if named:
        warn(
            f"{config.source}: 'auto_map' names the checkpoint's own code, {named!r:.200}, which WarpNet does not run. "
            "Results are those of transformers without trust_remote_code, and may not be what the authors meant"
        )
