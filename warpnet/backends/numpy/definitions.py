"""What each op computes. Arithmetic is float32 whatever the dtype, and a result is rounded once."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, singledispatch
from itertools import groupby
from typing import Any

import numpy as np

from warpnet.backends.numpy import convolution, paged, quantized, tensors
from warpnet.backends.numpy.attention import Scoring, attend, softmax, split_heads
from warpnet.backends.numpy.rows import Read, as_rows, linear, normalize, rotate, spans, upcast
from warpnet.core import dtypes, ops
from warpnet.core.dtypes import Array
from warpnet.core.operands import POOL_SKIP, Matrix, Quantized
from warpnet.core.ops.post_norm import PostNorm
from warpnet.core.tensor import Tensor

Definition = Callable[[Any, Read], Array | tuple[Array, ...]]
"""Gives an op's result, or a tuple of them, not yet rounded or reshaped."""


def compute(op: ops.Op, read: Read) -> list[Array]:
    """The results of `op`, whose tensors `read` turns into arrays."""
    specs = op.check()
    with np.errstate(all="ignore"):  # infinities and NaNs flow through, as they do on a GPU
        found = definition(op, specs)(op, read)
        pairs = zip(found if isinstance(found, tuple) else [found], specs, strict=True)
        return [dtypes.convert(array.reshape(shape), dtype) for array, (shape, dtype) in pairs]


def definition(op: ops.Op, results: Sequence[ops.Spec | Tensor]) -> Definition:
    """The function that gives these results of `op`."""
    if results and 0 in results[0].shape:
        return lambda *_: tuple(np.empty(0, np.float32) for _ in results)
    if type(op) not in _compute.registry:
        _register_generation()
    return _compute.dispatch(type(op))


@singledispatch
def _compute(op: ops.Op, read: Read) -> Array | tuple[Array, ...]:
    raise NotImplementedError(type(op))


@cache
def _register_generation() -> None:
    """These are imported on first use, so that an encoder does not wait for them."""
    from warpnet.backends.numpy import delta, experts, speculation, speech, tokens

    _compute.register(experts.experts)
    _compute.register(tokens.feed)
    _compute.register(tokens.sample)
    _compute.register(tokens.log_probs)
    _compute.register(speculation.rewind)
    _compute.register(speculation.ngram_draft)
    _compute.register(speculation.accept)
    _compute.register(delta.gated_delta)
    _compute.register(delta.drop_gates)
    _compute.register(delta.apply_gates)
    _compute.register(speech.log_mel)
    _compute.register(speech.store_encoded)
    _compute.register(speech.cross_attention)
    _compute.register(speech.transcript_rules)


_compute.register(linear)
_compute.register(convolution.convolve)
_compute.register(convolution.pixels)
_compute.register(convolution.pool_windows)
_compute.register(tensors.elementwise)
_compute.register(tensors.select)
_compute.register(tensors.concat)
_compute.register(tensors.reduce)
_compute.register(tensors.cumsum)
_compute.register(tensors.rope)


@_compute.register
def _matmul(op: ops.Matmul, read: Read) -> Array:
    return np.asarray(upcast(read(op.a)) @ upcast(read(op.b)))


@_compute.register
def _row_softmax(op: ops.Softmax, read: Read) -> Array:
    return (tensors.log_softmax if op.log else softmax)(as_rows(read(op.x)))


@_compute.register
def _row_norm(op: ops.Normalize, read: Read) -> Array:
    x = as_rows(read(op.x))
    return normalize(x if op.residual is None else x + as_rows(read(op.residual)), op.norm, read)


@_compute.register
def _post_norm(op: PostNorm, read: Read) -> Array:
    total: Array = normalize(as_rows(read(op.x)), op.norm, read) + as_rows(read(op.residual))
    return total * np.float32(op.scale)


@_compute.register
def _embed(op: ops.Embed, read: Read) -> Array:
    total, *others = (_rows_of(table, read(ids).reshape(-1), read) for table, ids in op.lookups)
    for rows in others:
        total += rows
    return total if op.norm is None else normalize(total, op.norm, read)


def _rows_of(table: Matrix, ids: Array, read: Read) -> Array:
    return quantized.gather(ids, read(table.data), table) if isinstance(table, Quantized) else upcast(read(table)[ids])


@_compute.register
def _gather(op: ops.Gather, read: Read) -> Array:
    rows: Array = read(op.x)[read(op.rows)]
    return rows


@_compute.register
def _quantize(op: ops.Quantize, read: Read) -> Array:
    return op.format.fit(read(op.weight), None if op.importance is None else read(op.importance))


@_compute.register
def _attention(op: ops.Attention, read: Read) -> Array:
    heads, arrays = op.heads, [read(tensor) for tensor in op.qkv]
    if op.rotation:
        rotated = _rotary(ops.Rotary(op.qkv[0], heads, op.rotation), read)
        arrays = [dtypes.rounded(rotated, op.qkv[0].dtype).reshape(op.qkv[0].shape)]
    if op.cache:
        return paged.attend_through_cache(op, op.cache, upcast(arrays[0]), read)
    if len(arrays) == 1:
        arrays = np.split(arrays[0], np.cumsum(heads.widths[:2]), axis=1)
    q, k, v = map(upcast, arrays)
    out = np.zeros(q.shape, np.float32)
    scoring = Scoring.of(op, read)
    pairs = zip(spans(op.sequences, len(q), read), spans(op.sequences, len(k), read), strict=True)
    # Neighbours of equal length are attended in one call; batches are sorted by length, so most have some.
    for lengths, equal in groupby(pairs, key=lambda pair: [span.stop - span.start for span in pair]):
        if all(lengths):
            run = list(equal)
            queries, keys = (slice(first.start, last.stop) for first, last in zip(run[0], run[-1], strict=True))
            split = partial(split_heads, heads, len(run))
            attend(split(q[queries]), split(k[keys]), split(v[keys]), split(out[queries]), scoring)
    return out


@_compute.register
def _rotary(op: ops.Rotary, read: Read) -> Array:
    out = read(op.qkv).astype(np.float32).reshape(op.qkv.shape[0], -1, op.heads.size)
    rotate(out, op.heads, op.rotation, read)
    return out


@_compute.register
def _pool(op: ops.Pool, read: Read) -> Array:
    x = upcast(read(op.x))
    skip = 0 if op.sequences.table is None else int(read(op.sequences.table)[POOL_SKIP])
    out = np.zeros((op.sequences.count, len(op.modes), x.shape[1]), np.float32)
    for pooled, span in zip(out, spans(op.sequences, len(x), read), strict=False):
        if len(rows := x[span][skip:]):
            pooled[:] = [_pool_tokens(rows, mode, skip) for mode in op.modes]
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
