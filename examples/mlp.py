"""Classify points with a small trained MLP, on the GPU if there is one. mlp_train.py made the weights.

python examples/mlp.py [--device cpu|cuda] [--weights FILE]
"""

import argparse

import numpy as np
from mlp_train import WEIGHTS, spiral

import warpnet as wn
from warpnet import nn

parser = argparse.ArgumentParser(description="Classify points with a small trained MLP.")
parser.add_argument("--device", default="auto")
parser.add_argument("--weights", default=WEIGHTS)
arguments = parser.parse_args()

points, arms = spiral(10_000, np.random.default_rng(1))  # training drew other points
x = wn.tensor(points, device=arguments.device)
x = x.to(dtype="float32" if x.device == "cpu" else "float16")

net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3), nn.Softmax())
net.load_weights(arguments.weights).to(device=x.device, dtype=x.dtype)
probabilities = wn.graph(net)(x).numpy()

for (across, up), row, arm in zip(points[:5], probabilities, arms, strict=False):
    print(f"({across:+.2f}, {up:+.2f}) lies on arm {arm}; predicted {row.argmax()} with probability {row.max():.3f}")
print(f"accuracy {np.mean(probabilities.argmax(axis=1) == arms):.2%} on {len(arms):,} new points, on {x.device}")
