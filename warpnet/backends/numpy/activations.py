"""Activations on float32 arrays, in place."""

import math

import numpy as np

from warpnet.core.dtypes import Array

_BLOCK = 1 << 16  # elements that stay in the L2 cache, with their temporaries, over an activation's many passes

# Both GELUs are x * (1 + tanh(x * p(x²))) / 2; these are each p's coefficients, highest power first. NumPy has no
# erf, so the first is a minimax fit that keeps (1 + erf(x / √2)) / 2 within 3e-8, half a float32 step, for every x.
_GELU_POLYNOMIALS = {
    "gelu": (1.75617125e-9, -1.32263357e-7, 3.96474462e-6, -5.53061947e-5, -3.25949734e-5, 0.0363330846, 0.797884941),
    "gelu_tanh": (0.044715 * math.sqrt(2 / math.pi), math.sqrt(2 / math.pi)),
}


def activate(x: Array, name: str | None) -> Array:
    """Overwrite `x` with `name(x)`."""
    if name is not None:
        lines = x.reshape(-1) if x.flags.c_contiguous else x
        step = max(1, _BLOCK // math.prod(lines.shape[1:]))
        for start in range(0, len(lines), step):
            lines[start : start + step] = _activated(lines[start : start + step], name)
    return x


def _activated(x: Array, name: str) -> Array:
    if name == "relu":
        y = np.maximum(x, 0)
    elif name == "tanh":
        y = np.tanh(x)
    elif name == "silu":
        y = x / (1 + np.exp(-x))
    else:
        square, (p, *lower) = x * x, _GELU_POLYNOMIALS[name]
        for coefficient in lower:
            p = p * square + coefficient
        y = x * 0.5 * (1 + np.tanh(p * x))
    return np.asarray(y)
