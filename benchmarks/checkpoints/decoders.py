"""Decoders' checkpoints in bfloat16, written straight to safetensors: one for each shape, shared by all parts."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoints import gemma3, qwen3_5, weights
from benchmarks.checkpoints.weights import Shape
from benchmarks.harness.processes import exclusive
from benchmarks.harness.shapes import Decoder

_SHARDS = 16  # writes to one file take turns in the kernel, so each thread gets a file of its own
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
_FAMILIES = {"gemma3_text": gemma3, "qwen3_5_text": qwen3_5}  # those whose modules have `shapes` and `spread`


def checkpoint(root: Path, shape: Decoder) -> Path:
    """The folder of this shape under `root`. It has no tokenizer, and no token ends a reply.

    The first process that asks writes it while the others wait. Its name holds a checksum of the settings and of the
    code that draws the weights, so a folder that an earlier run left is used only if it would come out the same.
    """
    config = {**shape.config, "architectures": [_ARCHITECTURES[shape.config["model_type"]]], "dtype": "bfloat16"}
    config_text = json.dumps({**config, "bos_token_id": None, "eos_token_id": None})
    checksum = zlib.crc32(config_text.encode() + Path(weights.__file__).read_bytes())
    folder = root / f"{shape.name}-{checksum:08x}"
    with exclusive(root / f"{folder.name}.lock"):
        if not (folder / "config.json").exists():
            folder.mkdir(exist_ok=True)
            _write_weights(folder, shape)
            (folder / "config.json").write_text(config_text)  # last, since it marks the folder as whole
    return folder


def with_tokenizer(root: Path, shape: Decoder, files: Callable[[int], Mapping[str, str]], folder: Path) -> Path:
    """Fill `folder` with links to the shape's checkpoint, and with the tokenizer that `files(vocabulary)` gives."""
    folder.mkdir()
    for path in checkpoint(root, shape).iterdir():
        (folder / path.name).symlink_to(path.resolve())
    for name, content in files(shape.vocabulary).items():
        (folder / name).write_text(content, encoding="utf-8")
    return folder


def tensor_shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    """Every tensor of the model, under transformers' names."""
    if family := _FAMILIES.get(config["model_type"]):
        return dict(family.shapes(config))
    return _gpt2_shapes(config) if config["model_type"] == "gpt2" else _llama_shapes(config)


def _llama_shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes


def _gpt2_shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    width = config["n_embd"]
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{layer}.{name}": shape for layer in range(config["n_layer"]) for name, shape in block.items()}
    shapes: dict[str, Shape] = {
        "transformer.wte.weight": (config["vocab_size"], width),
        "transformer.wpe.weight": (config["n_positions"], width),
    }
    for name, shape in {**layers, "ln_f": (width,)}.items():
        shapes[f"transformer.{name}.weight"] = shape
        shapes[f"transformer.{name}.bias"] = shape[-1:]
    return shapes


def _write_weights(folder: Path, shape: Decoder) -> None:
    shards: list[dict[str, Shape]] = [{} for _ in range(_SHARDS)]
    for name, size in sorted(tensor_shapes(shape.config).items(), key=lambda item: -math.prod(item[1])):
        smallest = min(shards, key=lambda shard: sum(map(math.prod, shard.values())))
        smallest[name] = size
    files = {folder / f"model-{index}.safetensors": shard for index, shard in enumerate(shards) if shard}
    weights.period("", (1, 1), shape.deviation)  # draws the pool once, rather than in every thread
    with ThreadPoolExecutor(len(files)) as threads:
        list(threads.map(partial(_write_shard, shape), files, files.values()))
    weight_map = {name: path.name for path, shard in files.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _write_shard(model: Decoder, path: Path, shapes: Mapping[str, Shape]) -> None:
    """The safetensors library would need every tensor in memory first."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            spread = family.spread(name) if (family := _FAMILIES.get(model.config["model_type"])) else None
            values = weights.period(name, shape, model.deviation, spread).view(np.uint16)
            for remaining in range(math.prod(shape), 0, -len(values)):
                file.write(values[:remaining])
