"""Train the MLP that mlp.py runs: it tells apart the three arms of a spiral. NumPy only; takes a few seconds.

python examples/mlp_train.py [OUTPUT.safetensors]
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WEIGHTS = Path(__file__).with_name("mlp.safetensors")
ARMS = 3
WIDTHS = (2, 64, 64, ARMS)
STEPS = 2000


def spiral(count, random):
    """Noisy points, and the arm that each lies on."""
    arm, radius = random.integers(ARMS, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * (arm / ARMS + radius) + random.normal(0, 0.25, count)
    return (radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)).astype(np.float32), arm


def gradients(layers, points, arms):
    """The mean cross-entropy, and its gradient for each weight and bias in turn."""
    inputs = [points]
    for weight, bias in layers:
        logits = inputs[-1] @ weight.T + bias
        inputs.append(np.maximum(logits, 0))
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    error = (probabilities - np.eye(ARMS)[arms]) / len(arms)
    found = []
    for (weight, _), x in zip(layers[::-1], inputs[-2::-1], strict=True):
        found[:0] = error.T @ x, error.sum(axis=0)
        error = error @ weight * (x > 0)
    return -np.log(probabilities[np.arange(len(arms)), arms]).mean(), found


def train():
    """Gradient descent with momentum, on fresh points at each step."""
    random = np.random.default_rng(0)
    layers = [(random.normal(0, (2 / n) ** 0.5, (m, n)), random.normal(0, 0.1, m)) for n, m in pairwise(WIDTHS)]
    parameters = [array for layer in layers for array in layer]
    velocities = [np.zeros_like(array) for array in parameters]
    for step in range(STEPS):
        loss, found = gradients(layers, *spiral(128, random))
        for parameter, velocity, gradient in zip(parameters, velocities, found, strict=True):
            velocity[:] = 0.9 * velocity + gradient
            parameter -= 0.1 * (1 - step / STEPS) * velocity
        if step % 400 == 0 or step == STEPS - 1:
            print(f"step {step:4}  loss {loss:.4f}")
    # Named as in Sequential(Linear, ReLU, Linear, ReLU, Linear), where the activations take the odd places.
    names = [f"{2 * index}.{kind}" for index in range(len(layers)) for kind in ("weight", "bias")]
    return {name: array.astype(np.float32) for name, array in zip(names, parameters, strict=True)}


if __name__ == "__main__":
    save_file(train(), sys.argv[1] if len(sys.argv) > 1 else WEIGHTS)
