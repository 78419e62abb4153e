"""A transformer block built from warpnet.nn, run op by op and as one graph, on the GPU if there is one.

python examples/transformer_block.py [--device cpu|cuda]
"""

import argparse
import time

import numpy as np

import warpnet as wn
from warpnet import nn


class Block(nn.Module):
    """Loads the state dict of `torch.nn.TransformerEncoderLayer(activation="gelu", norm_first=True)`."""

    def __init__(self, width, heads, hidden):
        self.norm1 = nn.LayerNorm(width)
        self.self_attn = nn.MultiheadAttention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, hidden)
        self.linear2 = nn.Linear(hidden, width)

    def forward(self, x):
        # On a GPU, `activation` and `residual` are applied inside the matrix product's kernel.
        x = self.self_attn(self.norm1(x), residual=x)
        return self.linear2(self.linear1(self.norm2(x), activation="gelu"), residual=x)


def milliseconds(function, x, repeats=20):
    start = time.perf_counter()
    for _ in range(repeats):
        y = function(x)
    y.numpy()  # waits for the GPU
    return 1000 * (time.perf_counter() - start) / repeats


def main():
    parser = argparse.ArgumentParser(description="Run a transformer block with random weights.")
    parser.add_argument("--device", default="auto")
    values = np.random.default_rng(0).normal(size=(2, 64, 256))
    x = wn.tensor(values, device=parser.parse_args().device)
    block = Block(width=256, heads=4, hidden=1024)
    reference = block(wn.tensor(values)).numpy()

    x = x.to(dtype="float32" if x.device == "cpu" else "float16")
    print(block.to(device=x.device, dtype=x.dtype))
    for name, function in (("op by op", block), ("graph", wn.graph(block))):
        error = abs(function(x).numpy() - reference).max()
        print(f"{name:8}  {milliseconds(function, x):7.3f} ms  largest difference from float32 on the CPU {error:.1e}")


if __name__ == "__main__":
    main()
