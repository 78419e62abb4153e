"""Activations on float32 arrays, in place."""

import math

import numpy as np

from warpnet.core.dtypes import Array


def activate(x: Array, name: str | None) -> Array:
    """Overwrite `x` with `name(x)`."""
    if name == "gelu":
        x *= 0.5 + 0.5 * np.vectorize(math.erf, otypes=[np.float32])(x * math.sqrt(0.5))
    elif name == "gelu_tanh":
        x *= 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    elif name == "relu":
        np.maximum(x, 0, out=x)
    elif name == "silu":
        x /= 1 + np.exp(-x)
    elif name == "tanh":
        np.tanh(x, out=x)
    return x
