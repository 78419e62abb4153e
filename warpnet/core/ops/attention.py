"""Attention over a packed batch or a paged cache, and the rotary position embedding that may come before it."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from warpnet.core import checks, dtypes
from warpnet.core.operands import MAX_HEAD_SIZE, Angles, Heads, Rotation, Scores, Sequences
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, row_bytes, shape_text, whole_bytes
from warpnet.core.paging import PAGE_TOKENS, PagedKV
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, UnsupportedError

_ROTATION_FLOPS = 3  # for each rotated element


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scores(q @ k.T)) @ v` within each sequence, as `[T, heads.count * heads.size]`.

    `qkv` is three `[T, width]` tensors, or one that holds them side by side, as `rotation` and `cache` need. A sequence
    may have more or fewer keys than queries; its last query then lines up with its last key. A query that sees no key
    gives zeros, and padding rows hold arbitrary bits.

    With a `cache`, each row's key and value are written to it, rounded to the dtype and then to the cache's own, and
    a sequence's keys are all that it has there.
    """

    qkv: tuple[Tensor, ...]
    heads: Heads
    sequences: Sequences
    scores: Scores = Scores()  # noqa: RUF009
    rotation: Rotation | None = None
    cache: PagedKV | None = None

    @property
    def scale(self) -> float:
        """The scale of the scores, or its default."""
        return 1 / math.sqrt(self.heads.size) if self.scores.scale is None else float(self.scores.scale)

    def operands(self) -> list[tuple[Tensor, int]]:
        """The tensor and first column of the queries, the keys and the values."""
        if len(self.qkv) == 3:
            return [(tensor, 0) for tensor in self.qkv]
        queries, keys, _ = self.heads.widths
        return [(self.qkv[0], column) for column in (0, queries, queries + keys)]

    def check(self) -> list[Spec]:
        heads, first = self.heads, checks.tensor("attention", "q", self.qkv[0], min_ndim=2)
        _check_heads_and_scores(heads, self.scores)
        widths = heads.widths if len(self.qkv) == 3 else (sum(heads.widths),)
        for name, tensor, width in zip("qkv", self.qkv, widths, strict=False):
            checks.optional("attention", name, tensor, first.dtype, (tensor.shape[0], width))
        if (self.rotation or self.cache) and len(self.qkv) != 1:
            raise InputError("attention: a rotation or a cache needs queries, keys and values in one tensor")
        if self.rotation:
            _check_rotation("attention", self.rotation, first, heads.size)
        if self.cache:
            self._check_cache(self.cache, first)
        return [Spec((first.shape[0], heads.widths[0]), first.dtype)]

    def _check_cache(self, cache: PagedKV, qkv: Tensor) -> None:
        if not self.scores.causal or self.scores.bias is not None:
            raise InputError("attention: a cache needs a causal mask and no bias")
        pool = checks.tensor("attention", "the cache", cache.pool, (qkv.dtype, "uint8"), min_ndim=5)
        shape = (*pool.shape[:2], 2, PAGE_TOKENS, self.heads.widths[1])
        checks.optional("attention", "the cache", pool, pool.dtype, shape)
        if not 0 <= cache.layer < pool.shape[1]:
            raise InputError(f"attention: layer {cache.layer} is outside the cache's 0 to {pool.shape[1] - 1}")
        checks.block_table("attention", cache.table, qkv.shape[0])

    def reads(self) -> list[Tensor]:
        return [*super().reads(), *self.writes()]

    def writes(self) -> list[Tensor]:
        return [self.cache.first_page] if self.cache else []

    def cost(self, meter: Meter) -> Cost:
        heads, scores, count = self.heads, self.scores, self.sequences.count
        even = [self.qkv[0].shape[0] // count] * count, [self.qkv[-1].shape[0] // count] * count
        queries, keys = (meter.live.lengths, meter.live.contexts) if meter.live else even
        seen = [_seen(*sizes, scores) for sizes in zip(queries, keys, strict=True)]
        width, kv_width, _ = heads.widths
        # A new key or value is read from `qkv` in place of the cache, and written to the cache besides.
        kv_rows = sum(rows for _, rows in seen) + (sum(queries) if self.cache else 0)
        nbytes = dtypes.nbytes((2, sum(queries) * width + kv_rows * kv_width), self.qkv[0].dtype)
        if self.cache and self.cache.fp8:
            nbytes -= 2 * (kv_rows - sum(queries)) * kv_width * (dtypes.nbytes((), self.qkv[0].dtype) - 1)
        nbytes += whole_bytes([scores.bias, scores.sinks]) + (
            _rotation_bytes(self.rotation, meter) if self.rotation else 0
        )
        kind = "cached attention" if self.cache else "causal attention" if scores.causal else "attention"
        name = fused_name(self.rotation and "rotary", kind, scores.window and "window", scores.bias is None or "bias")
        counts = heads.count if heads.kv_count == heads.count else f"{heads.count}/{heads.kv_count}"
        flops = 4 * sum(pairs for pairs, _ in seen) * width
        return Cost(name, shape_text(sum(queries), max(keys), counts, heads.size), self.qkv[0].dtype, flops, nbytes)


@dataclass(frozen=True)
class Rotary(Op):
    """Queries, keys and values side by side, after the `rotation` (RoPE) of the first two."""

    qkv: Tensor
    heads: Heads
    rotation: Rotation

    def check(self) -> list[Spec]:
        qkv = checks.tensor("rotary", "qkv", self.qkv, min_ndim=2)
        checks.optional("rotary", "qkv", qkv, qkv.dtype, (qkv.shape[0], sum(self.heads.widths)))
        _check_rotation("rotary", self.rotation, qkv, self.heads.size)
        return [Spec(qkv.shape, qkv.dtype)]

    def cost(self, meter: Meter) -> Cost:
        rotated = meter.shape[0] * (self.heads.count + self.heads.kv_count) * self.rotation.table.shape[1]
        nbytes = meter.live_bytes(self.qkv, *meter.results) + _rotation_bytes(self.rotation, meter)
        return Cost("rotary", shape_text(*meter.shape), self.qkv.dtype, rotated * _ROTATION_FLOPS, nbytes)


def _check_heads_and_scores(heads: Heads, scores: Scores) -> None:
    if heads.kv_count < 1 or heads.count < 1 or heads.count % heads.kv_count:
        raise InputError(f"attention: {heads.count} query heads cannot share {heads.kv_count} key and value heads")
    if not 1 <= heads.size <= MAX_HEAD_SIZE:
        raise UnsupportedError(f"attention: head size {heads.size} is outside the supported 1 to {MAX_HEAD_SIZE}")
    if scores.scale is not None:
        checks.finite("attention", "scale", scores.scale)
    if scores.window is not None and not (isinstance(scores.window, numbers.Integral) and scores.window >= 1):
        raise InputError(f"attention: window must be a positive integer or None, got {scores.window!r}")
    if scores.bias is not None:
        odd_width = scores.bias.shape[-1] | 1
        checks.optional("attention", "the bias", scores.bias, "float32", (heads.count, odd_width))
    if scores.cap is not None and not 0 < scores.cap < math.inf:
        raise InputError(f"attention: the soft cap must be a positive number or None, got {scores.cap!r}")
    checks.optional("attention", "the sinks", scores.sinks, "float32", (heads.count,))


def _check_rotation(op: str, rotation: Rotation, qkv: Tensor, head_size: int) -> None:
    checks.optional(op, "positions", rotation.positions, "int32", qkv.shape[:1])
    if isinstance(table := rotation.table, Angles):
        checks.optional(op, "speeds", table.speeds, "float32", (2, table.shape[1] // 2))
    else:
        checks.tensor(op, "table", table, ("float32",), min_ndim=2)
    if head_size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"{op}: head size {head_size} is outside the supported 1 to {MAX_HEAD_SIZE}")
    if len(shape := table.shape) != 2 or shape[1] % 2 or not 0 < shape[1] <= head_size:
        raise InputError(f"{op}: table must have an even width from 2 to the head size {head_size}, got shape {shape}")
    for norm in rotation.norms:
        if norm.kind != "rms" or norm.weight is None or norm.bias is not None:
            raise InputError(f"{op}: the norm of a head must be rms, with a weight and no bias")
        checks.norm(op, norm, qkv.dtype, head_size)


def _seen(queries: int, keys: int, scores: Scores) -> tuple[int, int]:
    """The pairs of a query and a key that it sees, and the keys that any query sees."""
    positions = np.arange(keys - queries, keys)
    reach = min(scores.window or keys + queries, keys + queries)
    first = np.maximum(positions - reach + 1, 0)
    stop = np.minimum(positions + (1 if scores.causal else reach), keys)
    return int(np.maximum(stop - first, 0).sum()), keys - int(first.min(initial=keys))


def _rotation_bytes(rotation: Rotation, meter: Meter) -> int:
    """The positions, the frequencies or else a stored row for each distinct position, and the norms' weights."""
    if isinstance(table := rotation.table, Angles):
        angles = row_bytes(table.speeds)
    else:
        angles = meter.distinct(rotation.positions) * row_bytes(table)
    return meter.live_bytes(rotation.positions) + angles + whole_bytes(norm.weight for norm in rotation.norms)
