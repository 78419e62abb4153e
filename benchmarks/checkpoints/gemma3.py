"""The tensors of Gemma 3's text model."""

from collections.abc import Mapping
from typing import Any

from benchmarks.checkpoints.weights import Shape

_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    """Every tensor, under transformers' names. The LM head is the embedding."""
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    block = {
        **{f"{name}_layernorm": (width,) for name in _NORMS},
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (size,)),
        "self_attn.q_proj": (queries, width),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, width)),
        "self_attn.o_proj": (width, queries),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width)),
        "mlp.down_proj": (width, inner),
    }
    found: dict[str, Shape] = {
        "model.embed_tokens.weight": (config["vocab_size"], width),
        "model.norm.weight": (width,),
    }
    for layer in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    return found


def spread(name: str) -> tuple[float, float] | None:
    """The mean and deviation of a norm's weight, to which the model adds 1."""
    return (0.0, 0.02) if name.endswith("norm.weight") else None
