"""Classify pictures with a small CNN, on the GPU if there is one. cnn_train.py trained it in PyTorch.

python examples/cnn.py [--device cpu|cuda] [--weights FILE]
"""

import argparse

import numpy as np
from cnn_train import SHAPES, WEIGHTS, network, pictures

import warpnet as wn

parser = argparse.ArgumentParser(description="Classify pictures with a small trained CNN.")
parser.add_argument("--device", default="auto")
parser.add_argument("--weights", default=WEIGHTS)
arguments = parser.parse_args()

pixels, shapes = pictures(500, np.random.default_rng(1))  # training drew other pictures
x = wn.tensor(pixels, device=arguments.device)
x = x.to(dtype="float32" if x.device == "cpu" else "float16")

net = network(wn.nn).load_weights(arguments.weights).to(device=x.device, dtype=x.dtype)


@wn.graph
def classify(x):
    # Each convolution runs as one op with its batch norm and its ReLU.
    probabilities = wn.ops.softmax(net(x))
    return probabilities.argmax(axis=1), probabilities.max(axis=1)


guesses, confidences = classify(x)
for shape, guess, confidence in zip(shapes[:5], guesses, confidences, strict=False):
    print(f"a {SHAPES[shape]}: predicted {SHAPES[guess]} with probability {float(confidence):.3f}")
print(f"accuracy {np.mean(guesses.numpy() == shapes):.2%} on {len(x):,} new pictures, on {x.device}")
