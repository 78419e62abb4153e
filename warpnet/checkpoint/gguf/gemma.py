"""Gemma's files: their settings, and the changes that llama.cpp makes to their tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf.blocks import FLOAT_TYPES
from warpnet.checkpoint.gguf.container import Stored
from warpnet.errors import CheckpointError

Json = dict[str, Any]

MODEL_TYPES = {"gemma2": "gemma2", "gemma3": "gemma3_text", "gemma4": "gemma4_text", "gemma-embedding": "gemma3_text"}
KEYS = (
    *("attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window_pattern", "rope.freq_base_swa"),
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
    *("attention.shared_kv_layers", "embedding_length_per_layer_input"),
    *(f"dense_{number}_feat_{end}" for number in (2, 3) for end in ("in", "out")),
)
# Each word of a tensor's name in transformers.
NAMES = {
    **{"post_attention_norm": "post_attention_layernorm", "layer_output_scale": "layer_scalar"},
    **{"ffn_norm": "pre_feedforward_layernorm", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"},
    **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    **{"per_layer_token_embd": "embed_tokens_per_layer", "per_layer_model_proj": "per_layer_model_projection"},
    **{"per_layer_proj_norm": "per_layer_projection_norm", "post_norm": "post_per_layer_input_norm"},
    **{"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection"},
    **{"ffn_gate_inp": "router.proj", "experts": "experts"},
}
_RENAMED = {
    "layer_output_scale.weight": "layer_output_scale",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LARGEST = {"gemma2": 46, "gemma3": 62}  # the layers of the size that scales scores by another width than its heads'
_ORIGINAL = "original_max_position_embeddings"
_STILL = 1e20  # a frequency that is divided by more than this does not turn


def as_llamas(architecture: str, own: Config, tensors: Mapping[str, Stored]) -> tuple[Config, Mapping[str, Stored]]:
    """The keys and tensors without what a file of Llama's could not state: all that differs between layers."""
    own = own.overridden({"attention.sliding_window": None})
    if architecture != "gemma4":
        return own, tensors
    others = {name: tensor for name, tensor in tensors.items() if name != "rope_freqs.weight"}
    return own.overridden({"feed_forward_length": 1, "attention.head_count_kv": 1}), others


def settings(architecture: str, own: Config, tensors: Mapping[str, Stored], usual: Json) -> Json:
    """What config.json has besides the `usual` settings, which were read `as_llamas`."""
    layers = usual["num_hidden_layers"]
    window = own.integer("attention.sliding_window", 4096 * (architecture == "gemma2"), minimum=0)
    sliding = _sliding(own, layers, 2 if architecture == "gemma2" else 6) if window else [False] * layers
    config: Json = {
        "model_type": MODEL_TYPES[architecture],
        "layer_types": [_SLIDING if flag else _FULL for flag in sliding],
        "sliding_window": window or None,
        "final_logit_softcapping": own.number("final_logit_softcapping", 30 * (architecture == "gemma2")) or None,
        "attn_logit_softcapping": own.number("attn_logit_softcapping", 50 * (architecture == "gemma2")) or None,
    }
    if architecture == "gemma4":
        return config | _gemma4(own, tensors, sliding)
    share = usual["hidden_size"] // usual["num_attention_heads"]
    config["query_pre_attn_scalar"] = share if layers == _LARGEST.get(architecture) else usual["head_dim"]
    if architecture == "gemma2":
        return config
    scaling = usual.get("rope_parameters")
    return config | {
        "rope_parameters": None,
        "rope_scaling": scaling and scaling | {_ORIGINAL: usual[_ORIGINAL]},
        "rope_local_base_freq": own.positive("rope.freq_base_swa", 10_000),
        "use_bidirectional_attention": architecture == "gemma-embedding",
    }


def _sliding(own: Config, layers: int, period: int) -> list[bool]:
    """Whether each layer has the window."""
    key = "attention.sliding_window_pattern"
    if isinstance(own.values.get(key), list):
        return list(map(bool, _for_each_layer(own, key, layers)))
    return [bool((index + 1) % own.integer(key, period)) for index in range(layers)]


def _for_each_layer(own: Config, key: str, layers: int) -> list[int]:
    values = own.values.get(key)
    if not isinstance(values, list):
        return [own.integer(key)] * layers
    if len(values) != layers or not isinstance(values[0], int):
        raise own.invalid(key, f"an array with a whole number for each of the {layers} blocks")
    return values


def _gemma4(own: Config, tensors: Mapping[str, Stored], sliding: list[bool]) -> Json:
    layers, sizes = (
        len(sliding),
        {True: own.integer("attention.key_length_swa"), False: own.integer("attention.key_length")},
    )
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        if own.integer(key, sizes[True]) != sizes[True]:
            raise own.unsupported(key, f"it must be the width of those layers' keys, {sizes[True]}")
    inner, kv_heads = (_for_each_layer(own, key, layers) for key in ("feed_forward_length", "attention.head_count_kv"))
    heads = zip(sliding, kv_heads, strict=True)
    proportional = {"rope_type": "proportional", "partial_rotary_factor": _turning(own, tensors, sizes[False])}
    table = tensors.get("per_layer_token_embd.weight")
    first_full = next((index for index, flag in enumerate(sliding) if not flag), 0)
    return {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "per_layer_config": {
            str(index): {"head_dim": sizes[flag], "num_key_value_heads": count}
            for index, (flag, count) in enumerate(heads)
        },
        "rope_parameters": {
            _SLIDING: {"rope_theta": own.positive("rope.freq_base_swa", 10_000)},
            _FULL: {"rope_theta": own.positive("rope.freq_base"), **proportional},
        },
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": own.integer("attention.shared_kv_layers", 0, minimum=0),
        "hidden_size_per_layer_input": own.integer("embedding_length_per_layer_input", 0, minimum=0),
        "vocab_size_per_layer_input": table and table.shape[0],
        "enable_moe_block": bool(own.values.get("expert_count")),
        "num_experts": own.values.get("expert_count"),
        "top_k_experts": own.values.get("expert_used_count"),
        "moe_intermediate_size": own.values.get("expert_feed_forward_length"),
    }


def _turning(own: Config, tensors: Mapping[str, Stored], size: int) -> float:
    """The share of a head that rotates. A file stops the other pairs by dividing their frequencies by a huge number."""
    tensor = tensors.get("rope_freqs.weight")
    if tensor is not None and tensor.type in FLOAT_TYPES and tensor.shape == (size // 2,):
        pairs = int((tensor.data == 1).sum())
        if (tensor.data[pairs:] > _STILL).all():
            return min((2 * pairs + 0.5) / size, 1)  # the half keeps rounding from losing a pair
    raise CheckpointError(
        f"{own.source}: tensor 'rope_freqs.weight' must say which of a head's {size // 2} pairs rotate"
    )


def original_tensors(config: Config, tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """The tensors with transformers' values: before Gemma 4, a file adds 1 to each norm's weight."""
    for name, tensor in tensors.items():
        if config.text("model_type") != "gemma4_text" and name.endswith("_norm.weight") and tensor.type in FLOAT_TYPES:
            tensor = Stored(tensor.type, tensor.shape, tensor.data.astype(np.float32) - 1)
        old = next(filter(name.endswith, _RENAMED), None)
        yield (name.removesuffix(old) + _RENAMED[old] if old else name), tensor
