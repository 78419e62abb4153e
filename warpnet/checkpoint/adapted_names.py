"""Finds the stored tensors that an adapter updates.

An adapter names layers as transformers holds them in memory, and some families are stored in another form: with other
names, with several layers in one matrix, or with a tensor for each expert.
"""

import re
from collections.abc import Iterator, Mapping

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.lora import MERGE_IT, Lora, Update
from warpnet.checkpoint.weights import Weights
from warpnet.errors import CheckpointError

Shares = list[Update | None]
"""The update, if any, to each of the equal runs of rows that make up a stored matrix."""

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GTE = {
    "attention.qkv_proj": _QKV,
    "attention.o_proj": ("self_attn.o_proj",),
    "mlp.up_gate_proj": ("mlp.up_proj", "mlp.gate_proj"),
    "mlp.down_proj": ("mlp.down_proj",),
}
_NOMIC = {
    "attn.Wqkv": _QKV,
    "attn.out_proj": ("self_attn.o_proj",),
    **{"mlp.fc11": ("mlp.up_proj",), "mlp.fc12": ("mlp.gate_proj",), "mlp.fc2": ("mlp.down_proj",)},
}
# By model type: what its stored blocks are called, and each stored layer with those that it holds.
_STORED: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "granitemoe": ("layers", {"block_sparse_moe.router.layer": ("block_sparse_moe.router",)}),
    **dict.fromkeys(("gte", "new"), ("encoder.layer", _GTE)),
    "mixtral": ("layers", {"block_sparse_moe.gate": ("mlp.gate",)}),
    "nomic_bert": ("encoder.layers", _NOMIC),
}
_IN_BLOCK = re.compile(r"layers\.(\d+)\.(.+)\.weight")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_BEFORE_0_19 = re.compile(r"0\.(\d|1[0-8])\.")


def stored_updates(lora: Lora, updates: Mapping[str, Update], config: Config, stored: Weights) -> dict[str, Shares]:
    """The adapter's `updates`, under the names by which the family of `config` asks for the `stored` tensors."""
    blocks, layers = _STORED.get(config.text("model_type"), ("", {}))
    found: dict[str, Shares] = {}
    for name, update in updates.items():
        if name.rpartition(".")[2] in _PARTS:
            found |= {own: [share] for own, share in _by_expert(lora, name, update, config, stored)}
            continue
        place, count = 0, 1
        if name not in stored and (inside := _IN_BLOCK.fullmatch(name)):
            for layer, held in layers.items():
                if inside[2] in held:
                    name, place, count = f"{blocks}.{inside[1]}.{layer}.weight", held.index(inside[2]), len(held)
        found.setdefault(name, [None] * count)[place] = update
    return found


def _by_expert(lora: Lora, name: str, stack: Update, config: Config, stored: Weights) -> Iterator[tuple[str, Update]]:
    """In the update to a stack, each expert has a run of the rows of `a`, and the columns of `b` go round them."""
    model_type, (module, _, parameter) = config.text("model_type"), name.rpartition(".")
    if model_type != "gpt_oss" and _BEFORE_0_19.match(lora.config.text("peft_version", "0.17.")):
        raise lora.config.unsupported("target_parameters", f"peft arranged experts otherwise before 0.19; {MERGE_IT}")
    text = config.section("text_config") if "text_config" in config else config
    count, parts = text.integer(text.alias("num_local_experts", "num_experts")), _PARTS[parameter]
    if stack.experts != count or len(stack.b) % len(parts):
        raise CheckpointError(
            f"{lora.source} updates {name!r} as {stack.experts} experts of {stack.shape}, but {config.source} has "
            f"{count}; check that the adapter was made for this model"
        )
    if model_type == "mixtral":
        parts = _MIXTRAL_PARTS[parameter]
        if "layers.0.mlp.gate.weight" not in stored:
            module = module.replace(".mlp.", ".block_sparse_moe.")
    rank, rows = len(stack.a) // count, len(stack.b) // len(parts)
    for expert in range(count):
        a, b = stack.a[expert * rank : (expert + 1) * rank], stack.b[:, expert::count]
        for index, part in enumerate(parts):  # in gpt-oss, the rows of the gate and of the up projection alternate
            own = b[index :: len(parts)] if model_type == "gpt_oss" else b[index * rows : (index + 1) * rows]
            yield f"{module}.{expert}.{part}.weight", stack._replace(a=a, b=own, experts=1)
