"""Chooses a family by `model_type`, since a checkpoint's `architectures` may name a head that it lacks."""

from collections.abc import Callable
from typing import NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.models import bert, modernbert, vit
from warpnet.models.builder import Builder
from warpnet.models.networks import ImageNetwork, TextNetwork


class _Family(NamedTuple):
    build: Callable[[Builder], TextNetwork | ImageNetwork]
    prefix: str
    """What a checkpoint with a head puts before the encoder's names."""
    other_heads: tuple[str, ...]
    """The tensors of this family's heads for other tasks, beside `_COMMON_HEADS`."""


_ROBERTA = _Family(bert.roberta, "roberta.", ("lm_head.",))
_FAMILIES = {
    "bert": _Family(bert.bert, "bert.", ("cls.",)),
    "camembert": _ROBERTA,
    "distilbert": _Family(bert.distilbert, "distilbert.", ("vocab_", "pre_classifier.")),
    "modernbert": _Family(modernbert.modernbert, "model.", ("head.", "decoder.")),
    "mpnet": _Family(bert.mpnet, "mpnet.", ("lm_head.",)),
    "roberta": _ROBERTA,
    "vit": _Family(vit.vit, "vit.", ("decoder.",)),
    "xlm-roberta": _ROBERTA,
}
_COMMON_HEADS = ("pooler.", "qa_outputs.")


def load_network(checkpoint: Checkpoint, backend: Backend, dtype: str) -> TextNetwork | ImageNetwork:
    """The checkpoint's network, with its weights on `backend` in `dtype`."""
    config = checkpoint.config
    check_supported(config)
    family = _FAMILIES[config.text("model_type")]
    weights = checkpoint.weights((family.prefix, "model."))
    network = family.build(Builder(config, weights, backend, dtypes.resolve(dtype, dtypes.FLOATS)))
    weights.ignore(*_COMMON_HEADS, *family.other_heads)
    if network.head is None:
        weights.ignore("classifier.")
    weights.finish()
    return network


def check_supported(config: Config) -> None:
    """Refuse other families, and settings that change what a network computes, some without changing its tensors."""
    model_type = config.choice("model_type", _FAMILIES)
    if "quantization_config" in config:
        raise config.unsupported("quantization_config", "use the unquantised checkpoint")
    for key in ("is_decoder", "is_causal", "add_cross_attention"):
        if config.flag(key, False):
            raise config.unsupported(key, "this family runs only as a bidirectional encoder")
    if config.values.get("pruned_heads"):
        raise config.unsupported("pruned_heads", "use the unpruned checkpoint")
    if model_type != "modernbert":  # which ignores the key, though its checkpoints carry one
        config.choice("position_embedding_type", ("absolute",), "absolute")
