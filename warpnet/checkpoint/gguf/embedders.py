"""Embedders' files: how they pool, and Nomic BERT's settings and names."""

from collections.abc import Mapping
from typing import Any

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.gguf.container import Stored

POOLING_FOLDER = "1_Pooling"
DENSE_FOLDERS = ("dense_2", "dense_3")
"""EmbeddingGemma's layers after pooling. A module's folder has the name of its tensor."""
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}

# Each word of a tensor's name in transformers.
NOMIC_NAMES = {
    **{"token_embd": "embeddings.word_embeddings", "token_types": "embeddings.token_type_embeddings"},
    **{"token_embd_norm": "emb_ln", "blk": "encoder.layers", "attn_qkv": "attn.Wqkv", "attn_output": "attn.out_proj"},
    **{"ffn_up": "mlp.fc11", "ffn_gate": "mlp.fc12", "ffn_down": "mlp.fc2"},
    **{"attn_output_norm": "norm1", "layer_output_norm": "norm2"},
}


def nomic_settings(own: Config, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """What its config.json has besides the sizes that every architecture states."""
    own.refuse("load the original checkpoint", "attention.causal", "rope.scaling.factor", "expert_count")
    types = tensors.get("token_types.weight")
    return {
        "model_type": "nomic_bert",
        "intermediate_size": own.integer("feed_forward_length"),
        "layer_norm_eps": own.number("attention.layer_norm_epsilon"),
        "rope_theta": own.positive("rope.freq_base", 1000.0),
        "type_vocab_size": types.shape[0] if types else 2,
    }


def module_files(own: Config, width: int, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """The files of sentence-transformers' modules, if the file says how to pool.

    No file says whether vectors are normalised. llama.cpp normalises them by default, and so do these modules.
    """
    if not (kind := own.integer("pooling_type", 0, minimum=0)):
        return {}
    if kind not in _POOLING_MODES:
        raise own.unsupported("pooling_type", "load the original checkpoint")
    dense = {name: tensor.shape for name in DENSE_FOLDERS if (tensor := tensors.get(f"{name}.weight"))}
    folders = [("Transformer", ""), ("Pooling", POOLING_FOLDER), *(("Dense", name) for name in dense)]
    folders.append(("Normalize", "2_Normalize"))
    plain = {"bias": False, "activation_function": "torch.nn.Identity"}
    return {
        "modules.json": [{"type": f"sentence_transformers.{name}", "path": path} for name, path in folders],
        **{
            f"{name}/config.json": plain | {"in_features": shape[-1], "out_features": shape[0]}
            for name, shape in dense.items()
        },
        f"{POOLING_FOLDER}/config.json": {"embedding_dimension": width, "pooling_mode": _POOLING_MODES[kind]},
    }
