"""What each op computes. Arithmetic is float32 whatever the dtype, and a result is rounded once."""

import math
from collections.abc import Callable
from functools import partial, singledispatch
from itertools import groupby
from typing import Any

import numpy as np

from warpnet.backends.cpu import decoding, fitting, packing
from warpnet.backends.cpu.activations import activate
from warpnet.backends.cpu.attention import attend, softmax, split_heads
from warpnet.backends.cpu.rows import Read, as_rows, linear, normalize, rotate, spans, wide
from warpnet.core import dtypes, ops
from warpnet.core.dtypes import Array
from warpnet.core.operands import POOL_SKIP
from warpnet.core.quantized import Lookup, Quantize
from warpnet.core.tensor import Shape, Tensor


def compute(op: ops.Op, read: Read) -> Array:
    """The result of `op`, whose tensors `read` turns into arrays."""
    shape, dtype = op.check()
    with np.errstate(all="ignore"):  # infinities and NaNs flow through, as they do on a GPU
        return dtypes.convert(definition(op, shape)(op, read).reshape(shape), dtype)


def definition(op: ops.Op, shape: Shape) -> Callable[[Any, Read], Array]:
    """The function that gives `op`'s result of this shape, not yet rounded or reshaped."""
    return (lambda *_: np.empty(0, np.float32)) if 0 in shape else _compute.dispatch(type(op))


@singledispatch
def _compute(op: ops.Op, read: Read) -> Array:
    raise NotImplementedError(type(op))


_compute.register(decoding.project)
_compute.register(decoding.recall)
_compute.register(decoding.cached_attention)
_compute.register(decoding.sample)


@_compute.register
def _linear(op: ops.Linear, read: Read) -> Array:
    return linear(as_rows(read(op.x)), op, read)


@_compute.register
def _matmul(op: ops.Matmul, read: Read) -> Array:
    return np.asarray(wide(read(op.a)) @ wide(read(op.b)))


@_compute.register
def _map(op: ops.Map, read: Read) -> Array:
    x = wide(read(op.x)).reshape(op.x.shape or 1)
    if op.combine is None:
        return activate(x.copy(), op.activation)
    other = wide(read(op.other)) if isinstance(op.other, Tensor) else x.dtype.type(op.other)
    return activate(x + other if op.combine == "add" else x * other, op.activation)


@_compute.register
def _row_softmax(op: ops.Softmax, read: Read) -> Array:
    return softmax(as_rows(read(op.x)))


@_compute.register
def _row_norm(op: ops.Normalize, read: Read) -> Array:
    x = as_rows(read(op.x))
    return normalize(x if op.residual is None else x + as_rows(read(op.residual)), op.norm, read)


@_compute.register
def _embed(op: ops.Embed, read: Read) -> Array:
    total, *others = (wide(read(table)[read(ids).reshape(-1)]) for table, ids in op.lookups)
    for rows in others:
        total += rows
    return total if op.norm is None else normalize(total, op.norm, read)


@_compute.register
def _lookup(op: Lookup, read: Read) -> Array:
    return packing.gather(read(op.ids).reshape(-1), read(op.table.data), op.table)


@_compute.register
def _quantize(op: Quantize, read: Read) -> Array:
    return fitting.quantize(read(op.weight), op.bits, None if op.importance is None else read(op.importance))


@_compute.register
def _attention(op: ops.Attention, read: Read) -> Array:
    heads = op.heads
    q, k, v = (
        wide(read(tensor)[:, column : column + width])
        for (tensor, column), width in zip(op.operands(), heads.widths, strict=True)
    )
    out = np.zeros(q.shape, np.float32)
    settings = op.score_scale, op.causal, op.window, None if op.relative_bias is None else read(op.relative_bias)
    pairs = zip(spans(op.sequences, len(q), read), spans(op.sequences, len(k), read), strict=True)
    # Neighbours of equal length are attended in one call; batches are sorted by length, so most have some.
    for lengths, equal in groupby(pairs, key=lambda pair: [span.stop - span.start for span in pair]):
        if all(lengths):
            run = list(equal)
            queries, keys = (slice(first.start, last.stop) for first, last in zip(run[0], run[-1], strict=True))
            split = partial(split_heads, heads, len(run))
            attend(split(q[queries]), split(k[keys]), split(v[keys]), split(out[queries]), *settings)
    return out


@_compute.register
def _rotary(op: ops.Rotary, read: Read) -> Array:
    out = read(op.qkv).astype(np.float32).reshape(op.qkv.shape[0], -1, op.heads.size)
    rotate(out, op.heads, op.rotation, read)
    return out


@_compute.register
def _pool(op: ops.Pool, read: Read) -> Array:
    x = wide(read(op.x))
    skip = 0 if op.sequences.table is None else int(read(op.sequences.table)[POOL_SKIP])
    out = np.zeros((op.sequences.count, len(op.modes), x.shape[1]), np.float32)
    for pooled, span in zip(out, spans(op.sequences, len(x), read), strict=False):
        if len(tokens := x[span][skip:]):
            pooled[:] = [_pool_tokens(tokens, mode, skip) for mode in op.modes]
    return out


def _pool_tokens(tokens: Array, mode: str, skip: int) -> Array:
    if mode in ("first", "last"):
        pooled = tokens[0 if mode == "first" else -1]
    elif mode == "max":
        pooled = tokens.max(0)
    elif mode == "weighted_mean":
        weights = np.arange(skip + 1, skip + 1 + len(tokens), dtype=np.float32)
        pooled = weights @ tokens / weights.sum()
    else:
        pooled = tokens.sum(0) / (len(tokens) if mode == "mean" else math.sqrt(len(tokens)))
    return np.asarray(pooled)


@_compute.register
def _patches(op: ops.Patches, read: Read) -> Array:
    images, height, width, channels = op.pixels.shape
    size, down, across = op.size, height // op.size, width // op.size
    pixels = read(op.pixels)[:, : down * size, : across * size] * read(op.scale) + read(op.offset)
    out = np.zeros((images, 1 + down * across, size * size * channels), np.float32)
    out[:, 1:] = pixels.reshape(images, down, size, across, -1).swapaxes(2, 3).reshape(images, down * across, -1)
    return out
