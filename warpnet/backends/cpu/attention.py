"""Softmax and attention on float32 arrays."""

import math
from collections.abc import Callable

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Heads

_SCORES = 1 << 18  # held at a time: they stay in the L2 cache, and memory is linear in length
_FEWEST_QUERIES = 64  # in a block, or its matrix products would be too thin to be fast
_LEAST_TOTAL = 2.0**-60  # beside this, a weight that underflowed is far less than a rounding error


def row_sums(x: Array) -> Array:
    """`x.sum(-1, keepdims=True)`; as a matrix-vector product it is several times faster on short rows."""
    sums: Array = x.reshape(-1, x.shape[-1]) @ np.ones(x.shape[-1], np.float32)
    return sums.reshape(*x.shape[:-1], 1)


def softmax(x: Array) -> Array:
    """Over the last axis. A row of nothing but -inf gives zeros."""
    weights: Array = x - x.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
    np.exp(weights, out=weights)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)  # the peak alone adds 1, unless all are -inf
    return weights


def split_heads(heads: Heads, sequences: int, x: Array) -> Array:
    """A view of `x` as `[sequence, kv head, query heads that share it (1 for keys and values), token, size]`."""
    return x.reshape(sequences, len(x) // sequences, heads.kv_count, -1, heads.size).transpose(0, 2, 3, 1, 4)


def mask(causal: bool, window: int | None, scores: Array, ahead: Array) -> None:
    """Hide the keys that a query may not see."""
    np.copyto(scores, -np.inf, where=(causal & (ahead > 0)) | (abs(ahead) >= (window or math.inf)))


def attend(
    q: Array, k: Array, v: Array, out: Array, scale: float, adjust: Callable[[Array, Array], None] | None
) -> None:
    """Write `softmax(scale * q @ k.T) @ v` to `out`. All are `[sequence, kv head, head of that group, token, size]`.

    `adjust(scores, ahead)` adds bias and masks in place. `ahead` is how far each key lies after each query, when the
    last query lines up with the last key.
    """
    heads, queries, keys = math.prod(q.shape[1:3]), q.shape[3], k.shape[3]
    rows = min(queries, max(_FEWEST_QUERIES, _SCORES // (heads * keys)))
    together = max(1, _SCORES // (heads * rows * keys))
    for first in range(0, len(q), together):
        group = slice(first, first + together)
        scaled_keys = np.multiply(k[group].swapaxes(3, 4), scale, order="C")
        for start in range(0, queries, rows):
            block = group, ..., slice(start, start + rows), slice(None)
            scores = q[block] @ scaled_keys
            if adjust is not None:
                adjust(scores, np.arange(-keys, 0) - np.arange(-queries, 0)[start : start + rows, None])
            np.matmul(_weights(scores), v[group], out=out[block])


def attend_in_pieces(q: Array, pieces: list[Array], keys: int) -> Array:
    """`softmax(q @ k.T) @ v` for one token's `[head, size]`, with the keys and values left where they lie.

    Each piece is `[page, key or value, token, kv head, size]`, and they hold `keys` tokens in all.
    """
    kv_count, size = pieces[0].shape[3:]
    q = q.reshape(kv_count, -1, size)
    scores, parts, start = np.empty((*q.shape[:2], keys), np.float32), [], 0
    for piece in pieces:
        pages, _, tokens = piece.shape[:3]
        part = scores[..., start : start + pages * tokens].reshape(kv_count, -1, pages, tokens).transpose(2, 0, 1, 3)
        parts.append(np.matmul(q, piece[:, 0].transpose(0, 2, 3, 1), out=part))
        start += pages * tokens
    scores -= np.maximum.reduce(scores, -1, keepdims=True)
    np.exp(scores, out=scores)
    sums = [part @ piece[:, 1].swapaxes(1, 2) for part, piece in zip(parts, pieces, strict=True)]
    total: Array = np.add.reduce(np.concatenate(sums)) / np.add.reduce(scores, -1, keepdims=True)
    return total.reshape(-1, size)


def _weights(scores: Array) -> Array:
    """`softmax(scores)`. Finding each row's peak costs more than all the rest, so first try without it."""
    weights: Array = np.exp(scores)
    totals = row_sums(weights)
    if not _LEAST_TOTAL < totals.min() <= totals.max() < np.inf:
        return softmax(scores)
    weights /= totals
    return weights
