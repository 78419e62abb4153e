"""A GGUF file's tensors, under the names and in the order of rows that transformers has."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf import embedders, experts, gemma, qwen35
from warpnet.checkpoint.gguf.blocks import QUANTIZED_TYPES, Mxfp4Type
from warpnet.checkpoint.gguf.container import Stored
from warpnet.checkpoint.gguf.settings import ROPE_TENSORS
from warpnet.checkpoint.mapped import release
from warpnet.checkpoint.packed import Packed, PackedMxfp4, PackedWeights
from warpnet.core.dtypes import Array
from warpnet.errors import CheckpointError

_LLAMA_NAMES = {
    **{"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head", "blk": "layers"},
    **{"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GPT2_NAMES = {
    **{"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head", "blk": "h"},
    **{"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"},
    **{"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
}
# Each word of a tensor's name in transformers, for the model types that differ from Llama.
_NAMES = {
    "gpt2": _GPT2_NAMES,
    "nomic_bert": embedders.NOMIC_NAMES,
    "phi3": _LLAMA_NAMES | {"ffn_up": "mlp.gate_up_proj"},
}
# The model types whose rotary pairs llama.cpp puts side by side, in the rows of Q and K.
_INTERLEAVED = ("llama", "mistral", "ministral3", "granite", "smollm3", "mixtral", "granitemoe")
_TRANSPOSED = re.compile(r"h\.\d+\.\w+\.c_\w+\.weight")


class GgufWeights(PackedWeights):
    """Nothing is read, or put in order, until it is asked for."""

    settings_name = "its metadata"

    def __init__(self, source: Path, config: Config, stored: Mapping[str, Stored]) -> None:
        model_type = config.text("model_type", "")  # which a module after the transformer lacks
        words = _NAMES.get(model_type, _LLAMA_NAMES) | experts.NAMES | experts.OWN_NAMES.get(model_type, {})
        if model_type in qwen35.MODEL_TYPES.values():
            words, stored = words | qwen35.NAMES, dict(qwen35.original_tensors(config, stored))
        if model_type in gemma.MODEL_TYPES.values():
            words, stored = words | gemma.NAMES, dict(gemma.original_tensors(config, stored))
        self._orders: dict[str, Array] = {}
        tensors: dict[str, Array | Packed | PackedMxfp4] = {}
        counts: Counter[str] = Counter()
        for own_name, tensor in experts.by_expert(stored):
            name, order = ".".join(words.get(word, word) for word in own_name.split(".")), None
            if name in tensors:
                raise CheckpointError(f"{source} holds tensor {name!r:.200} under two names; convert it again")
            if model_type in _INTERLEAVED and re.search(r"\.attn_[qk]\.", own_name):
                order = _original_order(tensor.shape[0], config.integer("head_dim"))
            if tensor.type in QUANTIZED_TYPES:
                if len(tensor.shape) != 2:
                    raise CheckpointError(f"{source}: tensor {own_name!r:.200} is in {tensor.type}, but is no matrix")
                tensors[name] = _packed(tensor, order)
                counts[tensor.type] += tensor.data.size
            elif own_name not in ROPE_TENSORS:
                tensors[name] = tensor.data
                self._orders |= {} if order is None else {name: order}
        kind = "+".join(name for name, _ in counts.most_common()) or None
        super().__init__(source, tensors, (), kind, lambda name: bool(_TRANSPOSED.fullmatch(name)))

    def claim(self, name: str, shape: tuple[int, ...]) -> Array:
        array = super().claim(name, shape)
        if name not in self._orders:
            return array
        ordered: Array = array[self._orders[name]]
        release(array)
        return ordered


def _original_order(rows: int, head_size: int) -> Array | None:
    """A head's row `2i + h` in the file was row `h * head_size / 2 + i`. A shape that has no such order fails later."""
    if rows % head_size or head_size % 2:
        return None
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)


def _packed(tensor: Stored, order: Array | None) -> Packed | PackedMxfp4:
    kind = QUANTIZED_TYPES[tensor.type]

    def read(rows: slice) -> Any:
        fields = kind.read(tensor.data[rows].copy() if order is None else tensor.data[order[rows]])
        release(tensor.data[: rows.stop])
        return fields

    if isinstance(kind, Mxfp4Type):
        return PackedMxfp4(tensor.shape, kind.format, read)
    return Packed(tensor.shape, kind.format, read)
