"""Llama's block, written with public ops and layers. A stack of them gives the logits that `wn.load` gives.

python examples/llama_block.py [FOLDER] [--device cpu|cuda]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import warpnet as wn
from warpnet import nn, ops


class Attention(nn.Module):
    def __init__(self, config):
        width, heads = config["hidden_size"], config["num_attention_heads"]
        self.size = config.get("head_dim") or width // heads
        self.theta = config.get("rope_parameters", config).get("rope_theta", 10_000.0)
        kv_width = config.get("num_key_value_heads", heads) * self.size
        self.q_proj = nn.Linear(width, heads * self.size, bias=False)
        self.k_proj = nn.Linear(width, kv_width, bias=False)
        self.v_proj = nn.Linear(width, kv_width, bias=False)
        self.o_proj = nn.Linear(heads * self.size, width, bias=False)

    def forward(self, x, positions):
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, self.size) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (ops.rope(each, positions, theta=self.theta) for each in (q, k))
        return self.o_proj(ops.attention(q, k, v, causal=True).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width, inner):
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(ops.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config):
        self.input_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.mlp = Mlp(config["hidden_size"], config["intermediate_size"])

    def forward(self, x, positions):
        x = x + self.self_attn(self.input_layernorm(x), positions)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """The attributes have the names of the checkpoint's tensors. RoPE is unscaled, as it is before Llama 3.1."""

    def __init__(self, config):
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids, positions):
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x, positions)
        return self.lm_head(self.norm(x))


def main():
    parser = argparse.ArgumentParser(description="Run Llama from public ops, and compare it with the loaded model.")
    parser.add_argument("folder", nargs="?", help="a Llama checkpoint; by default SmolLM2-135M-Instruct is downloaded")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    files = ["config.json", "model.safetensors"]
    folder = Path(arguments.folder or snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))

    config = json.loads((folder / "config.json").read_text())
    weights = {name.removeprefix("model."): each for name, each in wn.load_safetensors(folder / files[1]).items()}
    llama = Llama(config).load_weights(weights).to(device=arguments.device)
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=20)
    inputs = (wn.tensor(values, device=arguments.device) for values in (ids[None], np.arange(len(ids))))
    logits = wn.graph(llama)(*inputs)[0]

    difference = logits - wn.load(folder, arguments.device, "float32").forward(ids)
    print(f"{llama} picks token {logits[-1].argmax().item()} next")
    print(f"its logits differ from the loaded model's by {ops.sqrt((difference**2).mean()).item():.1e} on average")


if __name__ == "__main__":
    main()
