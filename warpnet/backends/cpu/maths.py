"""What each op computes. Arithmetic is float32 whatever the dtype, and a result is rounded once."""

import math
from collections.abc import Callable
from functools import partial, singledispatch
from itertools import groupby, pairwise

import numpy as np

from warpnet.backends.cpu.activations import activate
from warpnet.backends.cpu.attention import attend, row_sums, softmax
from warpnet.core import dtypes, ops
from warpnet.core.dtypes import Array
from warpnet.core.operands import LIVE_COUNT, POOL_SKIP, STARTS, Heads, Norm, Rotation, Sequences
from warpnet.core.tensor import Tensor

Read = Callable[[Tensor], Array]


def compute(op: ops.Op, read: Read) -> Array:
    """The result of `op`, whose tensors `read` turns into arrays."""
    shape, dtype = op.check()
    if 0 in shape:
        return np.empty(shape, dtypes.NUMPY[dtype])
    with np.errstate(all="ignore"):  # infinities and NaNs flow through, as they do on a GPU
        return dtypes.convert(np.asarray(_compute(op, read)).reshape(shape), dtype)


def _wide(x: Array) -> Array:
    return x if x.dtype == np.int32 else x.astype(np.float32, copy=False)


def _rows(x: Array) -> Array:
    return _wide(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _spans(sequences: Sequences, rows: int, read: Read) -> list[slice]:
    if sequences.table is None:
        length = rows // sequences.count
        return [slice(index * length, (index + 1) * length) for index in range(sequences.count)]
    table = read(sequences.table)
    return [slice(*pair) for pair in pairwise(table[STARTS : STARTS + table[LIVE_COUNT] + 1].tolist())]


def _normalize(x: Array, norm: Norm, read: Read) -> Array:
    width = x.shape[1]
    y: Array = x - row_sums(x) / width if norm.kind == "layer" else x.copy()
    squares = np.vecdot(y, y)[:, None]
    y /= np.maximum(np.sqrt(squares), norm.eps) if norm.kind == "l2" else np.sqrt(squares / width + norm.eps)
    if norm.weight is not None:
        y *= _wide(read(norm.weight))
    if norm.bias is not None:
        y += _wide(read(norm.bias))
    return y


@singledispatch
def _compute(op: ops.Op, read: Read) -> Array:
    raise NotImplementedError(type(op))


@_compute.register
def _linear(op: ops.Linear, read: Read) -> Array:
    y = _rows(read(op.x)) @ _wide(read(op.weight)).T
    if op.bias is not None:
        y += _wide(read(op.bias))
    if op.gated:
        gate, up = np.split(y, 2, axis=1)
        y = activate(gate, op.activation) * up
    else:
        activate(y, op.activation)
    if op.residual is not None:
        y += _rows(read(op.residual))
    return y


@_compute.register
def _matmul(op: ops.Matmul, read: Read) -> Array:
    return _wide(read(op.a)) @ _wide(read(op.b))


@_compute.register
def _map(op: ops.Map, read: Read) -> Array:
    x = _wide(read(op.x)).reshape(op.x.shape or 1)
    if op.combine is None:
        return activate(x.copy(), op.activation)
    other = _wide(read(op.other)) if isinstance(op.other, Tensor) else x.dtype.type(op.other)
    return activate(x + other if op.combine == "add" else x * other, op.activation)


@_compute.register
def _row_softmax(op: ops.Softmax, read: Read) -> Array:
    return softmax(_rows(read(op.x)))


@_compute.register
def _row_norm(op: ops.Normalize, read: Read) -> Array:
    x = _rows(read(op.x))
    return _normalize(x if op.residual is None else x + _rows(read(op.residual)), op.norm, read)


@_compute.register
def _embed(op: ops.Embed, read: Read) -> Array:
    total, *others = (_wide(read(table)[read(ids).reshape(-1)]) for table, ids in op.lookups)
    for rows in others:
        total += rows
    return total if op.norm is None else _normalize(total, op.norm, read)


@_compute.register
def _attention(op: ops.Attention, read: Read) -> Array:
    heads = op.heads
    q, k, v = (
        _wide(read(tensor)[:, column : column + width])
        for (tensor, column), width in zip(op.operands(), heads.widths, strict=True)
    )
    out = np.zeros(q.shape, np.float32)
    adjust = partial(_bias_and_mask, op, read) if op.causal or op.window or op.relative_bias is not None else None
    spans = zip(_spans(op.sequences, len(q), read), _spans(op.sequences, len(k), read), strict=True)
    # Neighbours of equal length are attended in one call; batches are sorted by length, so most have some.
    for lengths, equal in groupby(spans, key=lambda pair: [span.stop - span.start for span in pair]):
        if all(lengths):
            run = list(equal)
            queries, keys = (slice(first.start, last.stop) for first, last in zip(run[0], run[-1], strict=True))
            split = partial(_split_heads, heads, len(run))
            attend(split(q[queries]), split(k[keys]), split(v[keys]), split(out[queries]), op.score_scale, adjust)
    return out


def _split_heads(heads: Heads, sequences: int, x: Array) -> Array:
    """A view of `x` as `[sequence, kv head, query heads that share it (1 for keys and values), token, size]`."""
    return x.reshape(sequences, len(x) // sequences, heads.kv_count, -1, heads.size).transpose(0, 2, 3, 1, 4)


def _bias_and_mask(op: ops.Attention, read: Read, scores: Array, ahead: Array) -> None:
    if op.relative_bias is not None:
        reach = op.relative_bias.shape[1] // 2
        scores += read(op.relative_bias).take(reach + ahead.clip(-reach, reach), axis=1).reshape(scores.shape[1:])
    if op.causal or op.window:
        np.copyto(scores, -np.inf, where=(op.causal & (ahead > 0)) | (abs(ahead) >= (op.window or math.inf)))


@_compute.register
def _rotary(op: ops.Rotary, read: Read) -> Array:
    out = read(op.qkv).astype(np.float32).reshape(op.qkv.shape[0], -1, op.heads.size)
    rotate(out, op.heads, op.rotation, read)
    return out


def rotate(qkv: Array, heads: Heads, rotation: Rotation, read: Read) -> None:
    """Apply `rotation` in place to float32 `[T, every head, size]`."""
    turned, half = heads.count + heads.kv_count, rotation.table.shape[1] // 2
    for norm, part in (rotation.query_norm, qkv[:, : heads.count]), (rotation.key_norm, qkv[:, heads.count : turned]):
        if norm is not None:
            part[:] = _normalize(part.reshape(-1, heads.size), norm, read).reshape(part.shape)
    rows = read(rotation.table)[read(rotation.positions), None]
    cos, sin, low, high = rows[..., :half], rows[..., half:], qkv[:, :turned, :half], qkv[:, :turned, half : 2 * half]
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


@_compute.register
def _pool(op: ops.Pool, read: Read) -> Array:
    x = _wide(read(op.x))
    skip = 0 if op.sequences.table is None else int(read(op.sequences.table)[POOL_SKIP])
    out = np.zeros((op.sequences.count, len(op.modes), x.shape[1]), np.float32)
    for pooled, span in zip(out, _spans(op.sequences, len(x), read), strict=False):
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
