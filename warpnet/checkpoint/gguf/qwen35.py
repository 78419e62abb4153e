"""Qwen3.5's files: the settings of its recurrent layers, and the changes that llama.cpp makes to its tensors.

One change stays. The files order value heads so that they take the key heads in turn, and the kernels read them so.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf.blocks import FLOAT_TYPES
from warpnet.checkpoint.gguf.container import Stored

MODEL_TYPES = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
KEYS = (
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
    *("attention.recurrent_layers", "full_attention_interval", "nextn_predict_layers", "rope.dimension_sections"),
    "expert_shared_feed_forward_length",
)
# Each word of a tensor's name in transformers.
NAMES = {
    **{"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z", "ssm_a": "linear_attn.A_log"},
    **{"ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a", "ssm_dt": "linear_attn.dt_bias"},
    **{"ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj"},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    **{"ffn_gate_inp_shexp": "mlp.shared_expert_gate", "post_attention_norm": "post_attention_layernorm"},
}
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def settings(architecture: str, own: Config, blocks: int) -> dict[str, Any]:
    """What config.json has besides Llama's settings. The last of the `blocks` may be layers that only draft."""
    layers = blocks - own.integer("nextn_predict_layers", 0, minimum=0, maximum=blocks - 1)
    heads = own.integer("ssm.time_step_rank")
    config = {
        "model_type": MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "full_attention_interval": own.integer("full_attention_interval", 4),
        "linear_conv_kernel_dim": own.integer("ssm.conv_kernel"),
        "linear_key_head_dim": own.integer("ssm.state_size"),
        "linear_value_head_dim": own.integer("ssm.inner_size") // heads,
        "linear_num_key_heads": own.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "_tiled_value_heads": True,
    }
    if (recurrent := own.values.get("attention.recurrent_layers")) is not None:
        if not isinstance(recurrent, list):
            raise own.invalid("attention.recurrent_layers", "an array with a flag for each block")
        config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in recurrent[:layers]]
    if architecture == "qwen35moe":
        config["moe_intermediate_size"] = own.integer("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = own.integer("expert_shared_feed_forward_length")
    return config


def original_tensors(config: Config, tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """The tensors that text needs, with transformers' shapes and values. A misshapen one is refused later."""
    heads, layers = config.integer("linear_num_value_heads"), config.integer("num_hidden_layers")
    for name, tensor in tensors.items():
        block, _, rest = name.removeprefix("blk.").partition(".")
        word = rest.partition(".")[0] if name.startswith("blk.") else block
        if block.isdecimal() and len(block) < 9 and int(block) >= layers:
            continue
        if word in _JOINED:
            last = heads * (config.integer("linear_value_head_dim") if word == "attn_qkv_gate" else 1)
            for part, data in zip(_JOINED[word], (tensor.data[:-last], tensor.data[-last:]), strict=True):
                yield name.replace(word, part), Stored(tensor.type, (len(data), *tensor.shape[1:]), data)
        else:
            yield name.replace("ssm_dt.bias", "ssm_dt"), _original(word, tensor)


def _original(word: str, tensor: Stored) -> Stored:
    data = tensor.data
    if tensor.type not in FLOAT_TYPES:
        return tensor
    if word == "ssm_conv1d":
        data = data[:, None]
    elif word == "ffn_gate_inp_shexp":
        data = data.reshape(1, -1)
    elif word == "ssm_a":
        with np.errstate(all="ignore"):
            data = np.log(-data.astype(np.float32))
    elif word.endswith("_norm") and word != "ssm_norm":
        data = data.astype(np.float32) - 1
    return Stored(tensor.type, data.shape, data)
