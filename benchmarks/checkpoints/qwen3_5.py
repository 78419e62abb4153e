"""The tensors of a dense Qwen3.5 whose other settings have their defaults."""

from collections.abc import Mapping
from typing import Any

from benchmarks.checkpoints.weights import Shape

_DELTA_SIZE, _TAPS, _INTERVAL = 128, 4, 4


def shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    """Every tensor, under transformers' names."""
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    heads = config["linear_num_value_heads"]
    values, convolved = _DELTA_SIZE * heads, _DELTA_SIZE * (heads + 2 * config["linear_num_key_heads"])
    common = {
        **dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (width,)),
        **dict.fromkeys(("mlp.gate_proj.weight", "mlp.up_proj.weight"), (inner, width)),
        "mlp.down_proj.weight": (width, inner),
    }
    attention = {
        "self_attn.q_proj.weight": (2 * queries, width),
        **dict.fromkeys(("self_attn.k_proj.weight", "self_attn.v_proj.weight"), (keys, width)),
        "self_attn.o_proj.weight": (width, queries),
        **dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (size,)),
    }
    delta = {
        "linear_attn.in_proj_qkv.weight": (convolved, width),
        "linear_attn.in_proj_z.weight": (values, width),
        **dict.fromkeys(("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"), (heads, width)),
        **dict.fromkeys(("linear_attn.A_log", "linear_attn.dt_bias"), (heads,)),
        "linear_attn.conv1d.weight": (convolved, 1, _TAPS),
        "linear_attn.norm.weight": (_DELTA_SIZE,),
        "linear_attn.out_proj.weight": (width, values),
    }
    found: dict[str, Shape] = dict.fromkeys(
        ("model.embed_tokens.weight", "lm_head.weight"), (config["vocab_size"], width)
    )
    for layer in range(config["num_hidden_layers"]):
        block = common | (delta if (layer + 1) % _INTERVAL else attention)
        found |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return found | {"model.norm.weight": (width,)}


def spread(name: str) -> tuple[float, float] | None:
    """The mean and deviation of a tensor that is not drawn as Llama's are: so that heads remember, and have a say."""
    if name.endswith("A_log"):
        return -3.0, 1.0
    if name.endswith("conv1d.weight"):
        return 0.0, 0.5
    return (0.0, 0.02) if name.endswith("norm.weight") and "linear_attn" not in name else None  # the model adds 1
