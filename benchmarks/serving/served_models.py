"""Random checkpoints with tokenizers, for the server. Making them takes neither PyTorch nor a network."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_POOL = 1_000_003  # weights repeat after this many, a prime, since drawing a billion would take longer than the run


def words(random: np.random.Generator, count: int, vocabulary: int) -> str:
    """A text of `count` tokens."""
    return " ".join(f"w{index}" for index in random.integers(len(_SPECIALS), vocabulary, count).tolist())


def bert(folder: Path, layers: int, width: int, heads: int, vocabulary: int) -> Path:
    """A BERT with one label, so that it embeds, reranks and classifies."""
    matrices = {"bert.pooler.dense": (width, width), "classifier": (1, width)}
    norms = ["bert.embeddings.LayerNorm"]
    for layer in (f"bert.encoder.layer.{index}" for index in range(layers)):
        squares = "self.query", "self.key", "self.value", "output.dense"
        matrices |= {f"{layer}.attention.{name}": (width, width) for name in squares}
        matrices |= {f"{layer}.intermediate.dense": (4 * width, width), f"{layer}.output.dense": (width, 4 * width)}
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    shapes = matrices | dict.fromkeys(norms, (width,))
    biases = {f"{name}.bias": np.zeros(shape[0], np.float32) for name, shape in shapes.items()}
    tables = {"word": vocabulary, "position": 512, "token_type": 2}
    shapes |= {f"bert.embeddings.{name}_embeddings": (rows, width) for name, rows in tables.items()}
    config = {
        **{"model_type": "bert", "architectures": ["BertForSequenceClassification"], "id2label": {"0": "relevant"}},
        **{"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width},
        **{"num_attention_heads": heads, "vocab_size": vocabulary},
    }
    _save(folder, config, _weights(shapes, np.float32) | biases)
    (folder / "vocab.txt").write_text("\n".join([*_vocabulary(vocabulary), ""]))
    return folder


def llama(folder: Path, config: Mapping[str, Any]) -> Path:
    """A Llama in bfloat16 whose every token is a word, and none ends a reply."""
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = vocabulary, width
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        heights = {"q": width, "k": shared, "v": shared, "o": width}
        shapes |= {f"{layer}.self_attn.{name}_proj": (rows, width) for name, rows in heights.items()}
        shapes |= {f"{layer}.mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
        shapes |= {f"{layer}.mlp.down_proj": (width, inner)}
        shapes |= {f"{layer}.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    fixed = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "eos_token_id": []}
    _save(folder, {**config, **fixed}, _weights(shapes, ml_dtypes.bfloat16))
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    tokenizer = {
        **{"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "BertPreTokenizer"}},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {"type": "WordPiece", "vocab": {word: i for i, word in enumerate(_vocabulary(vocabulary))}, **pieces},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def _vocabulary(size: int) -> list[str]:
    return [*_SPECIALS, *(f"w{index}" for index in range(len(_SPECIALS), size))]


def _weights(shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    pool = random.standard_normal(_POOL, np.float32)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, dtype)
        return np.resize((np.roll(pool, random.integers(_POOL)) * shape[1] ** -0.5).astype(dtype), shape)

    return {f"{name}.weight": draw(shape) for name, shape in shapes.items()}


def _save(folder: Path, config: Mapping[str, Any], weights: dict[str, np.ndarray]) -> None:
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
