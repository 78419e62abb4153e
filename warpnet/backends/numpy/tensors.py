"""The ops on whole tensors: arithmetic, views, concatenation, reductions and running sums."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from warpnet.backends.numpy.activations import activate
from warpnet.backends.numpy.rows import Read, upcast
from warpnet.core import ops
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor

_FUNCTIONS: dict[str | None, Callable[[Array], Array]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
}


def elementwise(op: ops.Map, read: Read) -> Array:
    """`combine` is the name of a function of NumPy's."""
    x = upcast(read(op.x)).reshape(op.x.shape or 1)
    if op.combine:
        other = upcast(read(op.other)) if isinstance(op.other, Tensor) else x.dtype.type(op.other)
        x = getattr(np, op.combine)(*((other, x) if op.reflected else (x, other)))
    if op.activation in _FUNCTIONS:
        return _FUNCTIONS[op.activation](x)
    return activate(x if op.combine else x.copy(), op.activation)


def log_softmax(x: Array) -> Array:
    """Of each row."""
    shifted: Array = x - x.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
    shifted -= np.log(np.maximum(np.exp(shifted).sum(-1, keepdims=True), 1))  # the maximum adds 1, unless it is -inf
    return shifted


def select(op: ops.Select, read: Read) -> Array:
    """As plain bits, since `as_strided` does not know bfloat16."""
    flat = read(op.x).reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")[op.start :]
    return as_strided(bits, op.shape, [stride * flat.itemsize for stride in op.strides]).copy().view(flat.dtype)


def concat(op: ops.Concat, read: Read) -> Array:
    """In the tensors' own dtype."""
    return np.concatenate([read(tensor) for tensor in op.tensors], op.axis)


def reduce(op: ops.Reduce, read: Read) -> Array:
    """NumPy adds along an outer axis one step at a time, so float32 would lose digits that a GPU's tree keeps."""
    x = upcast(read(op.x))
    if op.mode in ("max", "argmax"):
        return np.asarray(getattr(x, op.mode)(1))
    total: Array = x.sum(1, _summing(x))
    return total / x.shape[1] if op.mode == "mean" else total


def cumsum(op: ops.Cumsum, read: Read) -> Array:
    """With the same sums as `reduce`."""
    x = upcast(read(op.x))
    return x.cumsum(1, _summing(x))


def rope(op: ops.Rope, read: Read) -> Array:
    """The angles are rounded to float32, as they are in training."""
    angles = read(op.positions).astype(np.float32)[:, None, None] * read(op.frequencies)
    cos, sin, (low, high) = np.cos(angles), np.sin(angles), np.split(upcast(read(op.x)), 2, 2)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], 2)


def _summing(x: Array) -> type:
    return np.int32 if x.dtype == np.int32 else np.float64
