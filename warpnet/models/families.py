"""Chooses a family by `model_type`, since a checkpoint's `architectures` may name a head that it lacks."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.saved import is_saved, saved_format
from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.errors import UnsupportedError
from warpnet.formats import FORMATS
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.networks import ImageNetwork, TextNetwork

if TYPE_CHECKING:
    from warpnet.models.calibration import Passages

Network = TextNetwork | ImageNetwork | DecoderNetwork


class _Family(NamedTuple):
    build: str
    """A function from a `Builder` to a network, after its module, which is imported only if it is needed."""
    prefix: str
    """What a checkpoint with a head puts before the body's names."""
    other_heads: tuple[str, ...]
    """The tensors of this family's heads for other tasks, beside `_COMMON_HEADS`."""
    decoder: bool = False


_ROBERTA = _Family("bert.roberta", "roberta.", ("lm_head.",))
_LLAMA = _Family("llama.llama", "model.", (), decoder=True)
_FAMILIES = {
    "bert": _Family("bert.bert", "bert.", ("cls.",)),
    "camembert": _ROBERTA,
    "distilbert": _Family("bert.distilbert", "distilbert.", ("vocab_", "pre_classifier.")),
    "gpt2": _Family("gpt2.gpt2", "transformer.", ("multiple_choice_head.",), decoder=True),
    "modernbert": _Family("modernbert.modernbert", "model.", ("head.", "decoder.")),
    "mpnet": _Family("bert.mpnet", "mpnet.", ("lm_head.",)),
    "roberta": _ROBERTA,
    "vit": _Family("vit.vit", "vit.", ("decoder.",)),
    "xlm-roberta": _ROBERTA,
    **dict.fromkeys(("llama", "mistral", "phi3", "qwen2", "qwen3"), _LLAMA),
}
_COMMON_HEADS = ("pooler.", "qa_outputs.")


def load_network(
    checkpoint: Checkpoint, backend: Backend, dtype: str, quantize: str | None = None, passages: Passages = tuple
) -> Network:
    """The checkpoint's network, with its weights on `backend` in `dtype`. Quantising calibrates on `passages`."""
    config = checkpoint.config
    check_supported(config, quantize)
    family, saved = _FAMILIES[config.text("model_type")], saved_format(checkpoint)
    if saved and quantize not in (None, saved):
        raise UnsupportedError(
            f"{checkpoint.folder} was saved in {saved}; leave quantize out, or load the original for {quantize}"
        )
    weights = checkpoint.weights((family.prefix, "model."))
    form, basics = saved or quantize, (config, weights, backend, dtypes.resolve(dtype, dtypes.FLOATS))
    packed = None
    if form:
        from warpnet.models.quantizing import PackedBuilder, QuantizingBuilder

        packed = (PackedBuilder if saved else QuantizingBuilder)(*basics, FORMATS[form])
    module, function = family.build.split(".")
    network: Network = getattr(import_module(f"warpnet.models.{module}"), function)(packed or Builder(*basics))
    weights.ignore(*_COMMON_HEADS, *family.other_heads)
    if network.head is None:
        weights.ignore("classifier.", *(["score."] if family.decoder else []))
    if packed and isinstance(network, DecoderNetwork):
        from warpnet.models.calibration import complete

        if not saved:
            weights.finish()  # before the long part
        network = replace(complete(network, packed, passages), quantize=form, stored=packed.stored)
    weights.finish()
    return network


def default_dtype(checkpoint: Checkpoint, backend: Backend) -> str:
    """Float32 on the CPU. On a GPU, bfloat16 if the config or the files show that the model may need its range."""
    if backend.name == "cpu":
        return "float32"
    config = checkpoint.config
    check_supported(config)  # a refusal by name says more than one about the files
    stated = config.text("dtype", config.text("torch_dtype", ""))
    return "bfloat16" if stated == "bfloat16" or checkpoint.weights().mostly("bfloat16") else "float16"


def check_supported(config: Config, quantize: str | None = None) -> None:
    """Refuse other families, and settings that change what a network computes, some without changing its tensors."""
    model_type = config.choice("model_type", sorted(_FAMILIES))
    if (is_saved(config) or quantize) and not _FAMILIES[model_type].decoder:
        raise UnsupportedError(f"{config.source}: only decoders can be quantised, and {model_type} is an encoder")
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
        config.choice("position_embedding_type", ("absolute",), "absolute")
