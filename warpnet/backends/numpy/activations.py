"""Activations on float32 arrays, in place."""

import math

import numpy as np

from warpnet.core.dtypes import Array

_BLOCK = 1 << 16  # elements that stay in the L2 cache, with two temporaries, over an activation's many passes

# Both GELUs are x * (1 + tanh(x * p(x²))) / 2; these are each p's coefficients, highest power first. NumPy has no
# erf, so the first is a minimax fit that keeps (1 + erf(x / √2)) / 2 within 3e-8, half a float32 step, for every x.
_GELU_POLYNOMIALS = {
    "gelu": (1.75617125e-9, -1.32263357e-7, 3.96474462e-6, -5.53061947e-5, -3.25949734e-5, 0.0363330846, 0.797884941),
    "gelu_tanh": (0.044715 * math.sqrt(2 / math.pi), math.sqrt(2 / math.pi)),
}


def activate(x: Array, name: str | None) -> Array:
    """Overwrite `x` with `name(x)`."""
    if name == "relu":
        np.maximum(x, 0, out=x)
    elif name == "tanh":
        np.tanh(x, out=x)
    elif name == "silu" and x.size <= _BLOCK // 8:  # too small to repay aligned scratch space
        _silu(x, np.empty(x.shape, np.float32))
    elif name is not None:
        lines = x.reshape(-1) if x.flags.c_contiguous else x
        step = max(1, _BLOCK // math.prod(lines.shape[1:]))
        scratch = _aligned(2, *lines[:step].shape)
        for start in range(0, len(lines), step):
            block = lines[start : start + step]
            first, second = scratch[:, : len(block)]
            if name == "silu":
                _silu(block, first)
            else:
                _gelu(block, first, second, _GELU_POLYNOMIALS[name])
    return x


def _aligned(*shape: int) -> Array:
    """Empty, and starting on a cache line: NumPy's own arrays need not, which slows each vector store."""
    size = math.prod(shape)
    flat = np.empty(size + 16, np.float32)
    start = -flat.ctypes.data % 64 // 4
    return flat[start : start + size].reshape(shape)


def _silu(x: Array, divisor: Array) -> None:
    np.negative(x, out=divisor)
    np.exp(divisor, out=divisor)
    divisor += 1
    x /= divisor


def _gelu(x: Array, square: Array, gate: Array, polynomial: tuple[float, ...]) -> None:
    np.square(x, out=square)
    np.multiply(square, polynomial[0], out=gate)
    for coefficient in polynomial[1:-1]:
        gate += coefficient
        gate *= square
    gate += polynomial[-1]
    gate *= x
    np.tanh(gate, out=gate)
    gate += 1
    x *= 0.5
    x *= gate
