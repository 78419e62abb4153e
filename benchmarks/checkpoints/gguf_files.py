"""A Llama of random blocks as a GGUF file with no tokenizer, in Q8_0 or in the usual mixture of Q4_K and Q6_K."""

import math
import struct
import zlib
from pathlib import Path

import numpy as np

from benchmarks.checkpoints.decoders import tensor_shapes
from benchmarks.harness.processes import exclusive
from benchmarks.harness.shapes import Decoder

TYPES = ("Q4_K_M", "Q8_0")
# Each type's number, the weights and bytes of a block, where its scale lies, and the deviation at a scale of 1.
_BLOCKS = {"Q8_0": (8, 32, 34, 0, 74), "Q4_K": (12, 256, 144, 0, 168), "Q6_K": (14, 256, 210, 208, 1370)}
_NAMES = {
    **{"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_KEYS = {
    **{"block_count": "num_hidden_layers", "context_length": "max_position_embeddings"},
    **{"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size"},
    **{"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"},
}
_PERIOD = 8191  # blocks, after which a matrix repeats; a prime, so that its rows differ
_ALIGNMENT = 32


def checkpoint(root: Path, shape: Decoder, mixture: str) -> Path:
    """The file of this shape under `root`. The first process that asks writes it while the others wait."""
    checksum = zlib.crc32(repr(shape.config).encode() + Path(__file__).read_bytes())
    path = root / f"{shape.name}-{checksum:08x}-{mixture}.gguf"
    with exclusive(path.with_suffix(".lock")):
        if not path.exists():
            _write(path.with_suffix(".part"), shape, mixture)
            path.with_suffix(".part").rename(path)
    return path


def _type_of(name: str, layers: int, mixture: str) -> str:
    """Q4_K_M has Q6_K for the head, and for V and the down projection of half the blocks."""
    if mixture == "Q8_0" or not name.startswith("blk."):
        return mixture if mixture == "Q8_0" else "Q6_K" if name == "output.weight" else "Q4_K"
    _, index, part, _ = name.split(".")
    layer, eighth = int(index), layers // 8
    finer = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if finer and part in ("attn_v", "ffn_down") else "Q4_K"


def _blocks(name: str, kind: str, deviation: float) -> np.ndarray:
    _, _, size, place, spread = _BLOCKS[kind]
    blocks = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(_PERIOD, size), dtype=np.uint8)
    blocks[:, place : place + 2].view(np.float16)[...] = deviation / spread
    if kind == "Q4_K":  # each group's minimum takes the step of its scale, which centres its weights
        blocks[:, 2:4].view(np.float16)[...] = 7.5 * deviation / spread
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    return blocks


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def _write(path: Path, shape: Decoder, mixture: str) -> None:
    """The `gguf` package would need every tensor in memory first."""
    config, entries, contents, end = shape.config, [], [], 0
    settings = [_text(f"llama.{key}") + struct.pack("<II", 4, config[name]) for key, name in _KEYS.items()]
    settings.append(_text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5))
    settings.append(_text("general.architecture") + struct.pack("<I", 8) + _text("llama"))
    for name, size in tensor_shapes(config).items():
        for theirs, own in _NAMES.items():
            name = name.replace(theirs, own)
        number, period, count = 0, np.ones(size[0], np.float32), size[0]
        if len(size) == 2:
            kind = _type_of(name, config["num_hidden_layers"], mixture)
            number, period, count = (
                _BLOCKS[kind][0],
                _blocks(name, kind, shape.deviation),
                math.prod(size) // _BLOCKS[kind][1],
            )
        end += -end % _ALIGNMENT
        entries.append(_text(name) + struct.pack(f"<I{len(size)}QIQ", len(size), *size[::-1], number, end))
        contents.append((period, count))
        end += count * period[0].nbytes
    with path.open("wb") as file:
        file.write(b"".join([b"GGUF", struct.pack("<IQQ", 3, len(entries), len(settings)), *settings, *entries]))
        for period, count in contents:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            for remaining in range(count, 0, -len(period)):
                file.write(period[:remaining])
