"""Softmax and attention on float32 arrays."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Heads
from warpnet.core.ops import Attention
from warpnet.core.tensor import Tensor

_SCORES = 1 << 18  # held at a time: they stay in the L2 cache, and memory is linear in length
_FEWEST_QUERIES = 64  # in a block, or its matrix products would be too thin to be fast


def softmax(x: Array) -> Array:
    """Over the last axis. A row of nothing but -inf gives zeros."""
    weights: Array = x - x.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
    np.exp(weights, out=weights)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)  # the maximum alone adds 1, unless all are -inf
    return weights


def split_heads(heads: Heads, sequences: int, x: Array) -> Array:
    """A view of `x` as `[sequence, kv head, query heads that share it (1 for keys and values), token, size]`."""
    return x.reshape(sequences, len(x) // sequences, heads.kv_count, -1, heads.size).transpose(0, 2, 3, 1, 4)


class Scoring(NamedTuple):
    """An op's `Scores`, with arrays for its tensors. The sinks are `[kv head, head of that group, 1, 1]`."""

    scale: float
    causal: bool
    window: int | None
    bias: Array | None
    cap: float | None
    sinks: Array | None

    @classmethod
    def of(cls, op: Attention, read: Callable[[Tensor], Array]) -> "Scoring":
        """Those of `op`."""
        scores = op.scores
        bias = None if scores.bias is None else read(scores.bias)
        sinks = None if scores.sinks is None else read(scores.sinks).reshape(op.heads.kv_count, -1, 1, 1)
        return cls(op.scale, scores.causal, scores.window, bias, scores.cap, sinks)


def attend(q: Array, k: Array, v: Array, out: Array, scoring: Scoring) -> None:
    """Write `softmax(scores(q @ k.T)) @ v` to `out`. All are `[sequence, kv head, head of that group, token, size]`.

    The last query lines up with the last key. `out` must start as zeros.
    """
    scale, causal, window, bias, cap, sinks = scoring
    heads, queries, keys = math.prod(q.shape[1:3]), q.shape[3], k.shape[3]
    rows = min(queries, max(_FEWEST_QUERIES, _SCORES // (heads * keys)))
    together = max(1, _SCORES // (heads * rows * keys))
    reach = int(window or keys + queries)
    for first in range(0, len(q), together):
        group = slice(first, first + together)
        scaled_keys = np.multiply(k[group].swapaxes(3, 4), scale, order="C")
        for start in range(0, queries, rows):
            places = range(keys - queries, keys)[start : start + rows]
            seen = slice(max(places.start + 1 - reach, 0), min(places.stop + (0 if causal else reach - 1), keys))
            if seen.start < seen.stop:
                block = group, ..., slice(start, start + rows), slice(None)
                scores = q[block] @ scaled_keys[..., seen]
                _soft_cap(scores, cap)
                _bias_and_mask(scores, places.start - seen.start, causal, window, bias)
                np.matmul(_weights(scores, sinks), v[group, ..., seen, :], out=out[block])


def _soft_cap(scores: Array, cap: float | None) -> None:
    if cap:
        np.multiply(np.tanh(scores / np.float32(cap)), np.float32(cap), out=scores)


def _bias_and_mask(scores: Array, diagonal: int, causal: bool, window: int | None, bias: Array | None) -> None:
    """`diagonal` is the key that lines up with the first query."""
    if bias is None and window is None:
        if not causal:
            return
        scores, diagonal = scores[..., max(diagonal, 0) :], min(diagonal, 0)  # every query sees the keys before it
    ahead = np.arange(scores.shape[-1]) - np.arange(diagonal, diagonal + scores.shape[-2])[:, None]
    if bias is not None:
        reach = bias.shape[1] // 2
        scores += bias.take(reach + ahead.clip(-reach, reach), axis=1).reshape(scores.shape[1:])
    if causal or window:
        np.copyto(scores, -np.inf, where=(causal & (ahead > 0)) | (abs(ahead) >= (window or math.inf)))


def attend_in_pieces(q: Array, pieces: list[Array], keys: int, scoring: Scoring) -> Array:
    """`softmax(scores(q @ k.T)) @ v` for one token's `[head, size]`, with the keys and values left where they lie.

    Each piece is `[page, key or value, token, kv head, size]`, and they hold `keys` tokens in all. Every head makes
    its own matrix-vector products, since BLAS would repack the keys for a product with a whole group.
    """
    kv_count, size = pieces[0].shape[3:]
    q = (q * scoring.scale).reshape(kv_count, -1, 1, size)
    scores, terms, start = np.empty((*q.shape[:3], keys), np.float32), [], 0
    for piece in pieces:
        pages, _, tokens = piece.shape[:3]
        part = scores[..., start : start + pages * tokens].reshape(kv_count, -1, 1, pages, tokens)
        weights = np.matmul(q, piece[:, :1].transpose(0, 3, 1, 4, 2), out=part.transpose(3, 0, 1, 2, 4))
        terms.append((weights, piece[:, 1:].transpose(0, 3, 1, 2, 4)))
        start += pages * tokens
    _soft_cap(scores, scoring.cap)
    peaks = np.maximum.reduce(scores, -1, keepdims=True)
    scores -= peaks
    np.exp(scores, out=scores)
    total: Array = np.add.reduce(np.concatenate([weights @ v for weights, v in terms]))
    sums = np.add.reduce(scores, -1, keepdims=True)
    total /= sums if scoring.sinks is None else sums + np.exp(scoring.sinks - peaks)
    return total.reshape(-1, size)


def _weights(scores: Array, sinks: Array | None) -> Array:
    """`softmax(scores)`, in which a sink takes its share."""
    if sinks is None:
        return softmax(scores)
    return softmax(np.concatenate([scores, np.broadcast_to(sinks, (*scores.shape[:-1], 1))], -1))[..., :-1]
