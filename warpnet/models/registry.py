"""Chooses a family by `model_type`, since a checkpoint's `architectures` may name a head that it lacks."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from warpnet.checkpoint import Checkpoint, Config, Weights
from warpnet.checkpoint.folder import is_foreign
from warpnet.checkpoint.saved import is_saved
from warpnet.errors import UnsupportedError

if TYPE_CHECKING:
    from warpnet.models.builder import Builder
    from warpnet.models.networks import Network


class _Family(NamedTuple):
    build: str
    """The function that builds the network, as `module.function` in `families`. It is imported on first use."""
    prefix: str
    """What a checkpoint with a head puts before the body's names."""
    other_heads: tuple[str, ...] = ()
    """The tensors of this family's heads for other tasks, beside `_COMMON_HEADS`."""
    decoder: bool = False
    other_prefixes: tuple[str, ...] = ()
    """What other checkpoints put there. The first that fits is taken off."""
    positions: str = "absolute"
    """An encoder's `position_embedding_type`."""
    overflows: bool = False
    """Whether its released models' values pass float16's range, however they are stored."""


def _gemma(build: str) -> _Family:
    others = "model.language_model.", "language_model."
    return _Family(build, "language_model.model.", decoder=True, other_prefixes=others, overflows=True)


_ROBERTA = _Family("bert.roberta", "roberta.", ("lm_head.",))
_GTE = _Family("gte.gte", "new.", ("lm_head.",), other_prefixes=("gte.",), positions="rope")
_QWEN3_5 = _Family("qwen3_5.dense", "model.language_model.", decoder=True, other_prefixes=("language_model.",))
_FAMILIES = {
    "bert": _Family("bert.bert", "bert.", ("cls.",)),
    "camembert": _ROBERTA,
    "clip": _Family("clip.clip", "clip.", ("logit_scale",)),
    "dinov2": _Family("vit.dinov2", "dinov2."),
    "distilbert": _Family("bert.distilbert", "distilbert.", ("vocab_", "pre_classifier.")),
    "gemma2": _gemma("gemma2.gemma2"),
    "gemma3": _gemma("gemma3.gemma3"),
    "gemma3_text": _gemma("gemma3.gemma3_text"),
    "gemma4": _gemma("gemma4.gemma4"),
    "gemma4_text": _gemma("gemma4.gemma4_text"),
    "gemma4_unified": _gemma("gemma4.gemma4_unified"),
    "gemma4_unified_text": _gemma("gemma4.gemma4_unified_text"),
    "gpt2": _Family("gpt2.gpt2", "transformer.", ("multiple_choice_head.",), decoder=True),
    "gpt_oss": _Family("gpt_oss.gpt_oss", "model.", decoder=True, overflows=True),
    "granite": _Family("granite.granite", "model.", decoder=True),
    "granitemoe": _Family("granite.granite_moe", "model.", decoder=True),
    "granitemoehybrid": _Family("granite.granite_hybrid", "model.", decoder=True),
    "gte": _GTE,
    "llama": _Family("llama.llama", "model.", decoder=True),
    "ministral3": _Family("ministral3.ministral3", "model.", decoder=True),
    "mistral": _Family("llama.mistral", "model.", decoder=True),
    "mistral3": _Family(
        "ministral3.mistral3",
        "language_model.model.",
        decoder=True,
        other_prefixes=("language_model.", "model.language_model."),
    ),
    "mixtral": _Family("mixtral.mixtral", "model.", decoder=True),
    "modernbert": _Family("modernbert.modernbert", "model.", ("head.", "decoder.")),
    "mpnet": _Family("bert.mpnet", "mpnet.", ("lm_head.",)),
    "new": _GTE._replace(build="gte.authors_gte"),
    "nomic_bert": _Family(
        "nomic_bert.nomic_bert", "nomic_bert.", ("cls.",), other_prefixes=("bert.",), positions="rope"
    ),
    "phi3": _Family("phi3.phi3", "model.", decoder=True),
    "qwen2": _Family("qwen.qwen2", "model.", decoder=True),
    "qwen3": _Family("qwen.qwen3", "model.", decoder=True),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _QWEN3_5),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _QWEN3_5._replace(build="qwen3_5.moe")),
    "qwen3_moe": _Family("qwen3_moe.qwen3_moe", "model.", decoder=True),
    "resnet": _Family("resnet.resnet", "resnet."),
    "roberta": _ROBERTA,
    "siglip": _Family("clip.siglip", "siglip.", ("logit_scale", "logit_bias")),
    "smollm3": _Family("smollm3.smollm3", "model.", decoder=True),
    "vit": _Family("vit.vit", "vit.", ("decoder.",)),
    "whisper": _Family("whisper.whisper", "model."),
    "xlm-roberta": _ROBERTA,
}
_COMMON_HEADS = ("pooler.", "qa_outputs.")


def open_weights(checkpoint: Checkpoint) -> Weights:
    """The checkpoint's tensors, under the names that its family asks for."""
    family = _FAMILIES[checkpoint.config.text("model_type")]
    return checkpoint.weights((family.prefix, *family.other_prefixes, "model."))


def build_network(build: Builder) -> Network:
    """The network of the config's family. The heads for other tasks are excused from being read."""
    family = _FAMILIES[build.config.text("model_type")]
    module, function = family.build.split(".")
    network: Network = getattr(import_module(f"warpnet.models.families.{module}"), function)(build)
    build.weights.ignore(*_COMMON_HEADS, *family.other_heads)
    if network.head is None:
        build.weights.ignore("classifier.", *(["score."] if family.decoder else []))
    return network


def is_decoder(config: Config) -> bool:
    """Whether the config's family is a decoder."""
    return _FAMILIES[config.text("model_type")].decoder


def overflows_float16(config: Config) -> bool:
    """Whether the family needs the range of bfloat16."""
    return _FAMILIES[config.text("model_type")].overflows


def check_supported(config: Config, quantize: str | None = None) -> None:
    """Refuse other families, and settings that change what a network computes, some without changing its tensors."""
    if "model_type" not in config and "pretrained_cfg" in config:
        raise UnsupportedError(
            f"{config.source} is in timm's format, and WarpNet reads that of transformers; "
            "load a checkpoint such as microsoft/resnet-50 or facebook/dinov2-small"
        )
    model_type = config.choice("model_type", sorted(_FAMILIES))
    if model_type == "whisper" and (is_foreign(config) or quantize):
        raise UnsupportedError(f"{config.source}: a speech model takes only unquantised weights")
    if (is_saved(config) or is_foreign(config) or quantize not in (None, "fp8", "int8")) and not is_decoder(config):
        raise UnsupportedError(
            f"{config.source}: {model_type} is an encoder, which takes only unquantised weights, "
            "with quantize='int8' on the CPU or 'fp8' on a GPU"
        )
    if config.values.get("pruned_heads"):
        raise config.unsupported("pruned_heads", "use the unpruned checkpoint")
    if _FAMILIES[model_type].decoder:
        if config.flag("add_cross_attention", False):
            raise config.unsupported("add_cross_attention", "this family attends only to its own tokens")
        return
    for key in ("is_decoder", "is_causal", "add_cross_attention"):
        if config.flag(key, False):
            raise config.unsupported(key, "this family runs only as a bidirectional encoder")
    if model_type != "modernbert":  # which ignores the key, though its checkpoints carry one
        positions = _FAMILIES[model_type].positions
        config.choice("position_embedding_type", (positions,), positions)
