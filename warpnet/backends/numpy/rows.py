"""Steps that several ops share, on rows of float32."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from warpnet.backends.numpy.activations import activate
from warpnet.backends.numpy.quantized import multiply
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.operands import LIVE_COUNT, STARTS, Angles, Heads, Norm, Quantized, Rotation, Sequences, rotary_rows
from warpnet.core.ops import Linear
from warpnet.core.tensor import Tensor

Read = Callable[[Tensor], Array]

_FLOAT32, _INT32 = dtypes.NUMPY["float32"], dtypes.NUMPY["int32"]


def upcast(x: Array) -> Array:
    """`x` in the dtype that arithmetic uses; a copy only if it has another."""
    return x if x.dtype is _FLOAT32 or x.dtype == _INT32 else x.astype(np.float32, copy=False)


def as_rows(x: Array) -> Array:
    """`upcast(x)` as a matrix."""
    return upcast(x) if x.ndim == 2 else upcast(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def spans(sequences: Sequences, rows: int, read: Read) -> list[slice]:
    """The rows of each live sequence."""
    if sequences.table is None:
        length = rows // sequences.count
        return [slice(index * length, (index + 1) * length) for index in range(sequences.count)]
    table = read(sequences.table).tolist()
    return [slice(*pair) for pair in pairwise(table[STARTS : STARTS + table[LIVE_COUNT] + 1])]


def normalize(x: Array, norm: Norm, read: Read) -> Array:
    """A new array of `norm(x)`."""
    width = x.shape[1]
    if norm.kind == "layer":
        x = x - x.mean(1, keepdims=True)
    squares = np.vecdot(x, x)[:, None]
    y: Array = x / (np.maximum(squares**0.5, norm.eps) if norm.kind == "l2" else (squares / width + norm.eps) ** 0.5)
    if norm.weight is not None:
        y *= upcast(read(norm.weight))
    if norm.bias is not None:
        y += upcast(read(norm.bias))
    return y


def linear(op: Linear, read: Read) -> Array:
    """A norm's result is rounded to the weight's dtype, as it is for a GPU's tensor cores."""
    x, weight = as_rows(read(op.x)), op.weight
    if op.pre_norm:
        x = dtypes.rounded(normalize(x, op.pre_norm, read), weight.dtype)
    y: Array = multiply(x, read(weight.data), weight) if isinstance(weight, Quantized) else x @ upcast(read(weight)).T
    if op.bias is not None:
        y += upcast(read(op.bias))
    if op.gated:
        half = y.shape[1] // 2
        y = activate(y[:, :half], op.activation) * y[:, half:]
    elif op.activation:
        activate(y, op.activation)
    if op.residual is not None:
        y += as_rows(read(op.residual))
    return y


def rotate(qkv: Array, heads: Heads, rotation: Rotation, read: Read) -> None:
    """Apply `rotation` in place to `[T, every head, size]`."""
    rotated, half = heads.count + heads.kv_count, rotation.table.shape[1] // 2
    norms = rotation.query_norm, rotation.key_norm, None if (eps := rotation.value_eps) is None else Norm("rms", eps)
    for norm, part in zip(norms, (qkv[:, : heads.count], qkv[:, heads.count : rotated], qkv[:, rotated:]), strict=True):
        if norm is not None:
            part[:] = normalize(part.reshape(-1, heads.size), norm, read).reshape(part.shape)
    table, positions = rotation.table, read(rotation.positions)
    if isinstance(table, Angles):
        rows = rotary_rows(positions, read(table.speeds), table.short_rows, table.gain)[:, None]
    else:
        rows = read(table).take(positions, axis=0)[:, None]
    cos, sin, low, high = rows[..., :half], rows[..., half:], qkv[:, :rotated, :half], qkv[:, :rotated, half : 2 * half]
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
