"""A BERT with a tokenizer and one label, which embeds, reranks and classifies. Making it needs no PyTorch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.checkpoints import weights, word_tokenizer
from benchmarks.checkpoints.weights import Shape


def checkpoint(folder: Path, layers: int, width: int, heads: int, vocabulary: int) -> Path:
    """Write the model to `folder`, in float32."""
    block = {
        "attention.self.query": (width, width),
        "attention.self.key": (width, width),
        "attention.self.value": (width, width),
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (4 * width, width),
        "output.dense": (width, 4 * width),
        "output.LayerNorm": (width,),
    }
    modules = {"bert.embeddings.LayerNorm": (width,), "bert.pooler.dense": (width, width), "classifier": (1, width)}
    for layer in range(layers):
        modules |= {f"bert.encoder.layer.{layer}.{name}": shape for name, shape in block.items()}
    shapes: dict[str, Shape] = {}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, rows in {"word": vocabulary, "position": 512, "token_type": 2}.items():
        shapes[f"bert.embeddings.{name}_embeddings.weight"] = (rows, width)
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "id2label": {"0": "relevant"},
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }
    tensors = {name: weights.tensor(name, shape, width**-0.5).astype(np.float32) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text(word_tokenizer.text(range(vocabulary)).replace(" ", "\n") + "\n")
    return folder
