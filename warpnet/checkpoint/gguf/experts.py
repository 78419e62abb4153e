"""What GGUF files of mixtures of experts have: their own settings, and tensors that stack the experts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf.container import Stored
from warpnet.core.ops.experts import MAX_EXPERTS

_STACK = re.compile(r"(blk\.\d+)\.ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")
_MODEL_TYPES = {
    "llama": "mixtral",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granitemoe",
    "qwen3moe": "qwen3_moe",
    "qwen35moe": "qwen3_5_moe_text",
}

# Each word of a tensor's name in transformers, with the words that `by_expert` brings.
NAMES = {
    **{"ffn_gate_inp": "mlp.gate", "experts": "mlp.experts"},
    **{f"expert_{part}": f"{part}_proj" for part in ("gate", "up", "down")},
}
OWN_NAMES = {
    "mixtral": {"expert_gate": "w1", "expert_up": "w3", "expert_down": "w2"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router", "experts": "block_sparse_moe.experts"},
    "gpt_oss": {
        "ffn_gate_inp": "mlp.router",
        "attn_sinks": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
    },
}


def expert_settings(architecture: str, own: Config, config: dict[str, Any]) -> dict[str, Any]:
    """What config.json has besides `config`, if the file has experts."""
    if not own.values.get("expert_count") and (architecture == "llama" or architecture not in _MODEL_TYPES):
        return {}
    if architecture not in _MODEL_TYPES:
        raise own.unsupported("expert_count", "it runs this architecture only without experts")
    settings: dict[str, Any] = {
        "model_type": _MODEL_TYPES[architecture],
        "num_local_experts": own.integer("expert_count"),
        "num_experts_per_tok": own.integer("expert_used_count"),
    }
    if (
        architecture == "qwen3moe"
    ):  # a file does not say whether shares add up to 1, and llama.cpp takes it that they do
        inner = own.integer("expert_feed_forward_length")
        return settings | {"moe_intermediate_size": inner, "norm_topk_prob": True}
    if architecture == "gpt-oss":
        rope = config.get("rope_parameters", {"rope_type": "default"})
        inner = own.integer("expert_feed_forward_length", config["intermediate_size"])
        return settings | {"intermediate_size": inner, "rope_parameters": {"truncate": False} | rope}
    return settings


def by_expert(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """The tensors, with each stack of experts as a tensor for each. A misshapen stack stays, and is refused later."""
    for name, tensor in tensors.items():
        stack, shape = _STACK.fullmatch(name), tensor.shape
        parts = stack[2].split("_") if stack else []
        if not stack or len(shape) < 2 or shape[0] > MAX_EXPERTS or shape[1] % len(parts):
            yield name.replace("attn_sinks.weight", "attn_sinks"), tensor
            continue
        rows = shape[1] // len(parts)
        for expert, data in enumerate(tensor.data):
            for index, part in enumerate(parts):
                own = Stored(tensor.type, (rows, *shape[2:]), data[index * rows : (index + 1) * rows])
                yield f"{stack[1]}.experts.{expert}.expert_{part}.{stack[3]}", own
