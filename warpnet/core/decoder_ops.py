"""The ops that only decoders use. `backends.cpu.decoding` defines what each one computes."""

import math
from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import Heads, Matrix, Norm, Rotation
from warpnet.core.ops import Op
from warpnet.core.paging import COLUMNS, PAGE_TOKENS, Cache, Histories
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class Project(Op):
    """`activation(norm(x) @ weight.T + bias) + residual` in `dtype`, by default the weight's. Gating is as `Linear`'s.

    With a norm, `x` is the float32 stream, and is rounded to the weight's dtype once normalised. Without one it has
    that dtype already. A residual and its result are float32.
    """

    x: Tensor
    weight: Matrix
    bias: Tensor | None = None
    activation: str | None = None
    gated: bool = False
    norm: Norm | None = None
    residual: Tensor | None = None
    dtype: str | None = None

    def check(self) -> tuple[Shape, str]:
        weight = checks.matrix("project", "weight", self.weight)
        x = checks.tensor("project", "x", self.x, ("float32" if self.norm else weight.dtype,), min_ndim=2)
        rows, dtype = weight.shape[0], self.dtype or weight.dtype
        if x.ndim != 2 or weight.shape[1:] != x.shape[1:]:
            raise InputError(f"project: x and weight must be matrices of one width, got {x.shape} and {weight.shape}")
        if self.gated and rows % 2:
            raise InputError(f"project: a gated weight needs an even number of rows, got shape {weight.shape}")
        if dtype != weight.dtype and (dtype != "float32" or self.activation or self.gated):
            raise InputError(f"project: a {weight.dtype} weight gives that dtype, or plain float32 sums")
        if self.residual is not None and dtype != "float32":
            raise InputError(f"project: a residual needs a float32 result, not {dtype}")
        if self.norm:
            if self.norm.kind not in ("layer", "rms"):
                raise InputError(f"project: the norm must be layer or rms, got {self.norm.kind!r}")
            checks.norm("project", self.norm, weight.dtype, x.shape[1])
        shape = (x.shape[0], rows // 2 if self.gated else rows)
        checks.optional("project", "bias", self.bias, weight.dtype, (rows,))
        checks.optional("project", "residual", self.residual, "float32", shape)
        checks.activation("project", self.activation)
        return shape, dtype


@dataclass(frozen=True)
class Recall(Op):
    """`ids` with each -1 replaced by the token last sampled for its sequence's slot. Padding rows give 0.

    Every id is also written to its place in `cache.tokens`.
    """

    ids: Tensor
    cache: Cache
    histories: Histories

    def check(self) -> tuple[Shape, str]:
        ids = checks.tensor("recall", "ids", self.ids, ("int32",), min_ndim=1)
        checks.optional("recall", "ids", ids, "int32", ids.shape[:1])
        _check_step("recall", self.cache, self.histories, ids.shape[0])
        return ids.shape, "int32"


@dataclass(frozen=True)
class CachedAttention(Op):
    """Causal attention to each sequence's cached places, as `[T, heads.count * heads.size]`.

    Queries and keys are rotated first, and each row's key and value, rounded to the dtype, are written to its place in
    the cache's `layer`. `scale` and `window` are as `Attention`'s. Padding rows of the result hold arbitrary bits.
    """

    qkv: Tensor
    heads: Heads
    cache: Cache
    layer: int
    histories: Histories
    rotation: Rotation | None = None
    scale: float | None = None
    window: int | None = None

    @property
    def score_scale(self) -> float:
        """`scale`, or its default."""
        return 1 / math.sqrt(self.heads.size) if self.scale is None else float(self.scale)

    def check(self) -> tuple[Shape, str]:
        op, widths = "cached attention", self.heads.widths
        qkv = checks.tensor(op, "qkv", self.qkv, min_ndim=2)
        checks.attention(op, self.heads, self.scale, self.window)
        checks.optional(op, "qkv", qkv, qkv.dtype, (qkv.shape[0], sum(widths)))
        stored = checks.tensor(op, "the cache", self.cache.keys_values, (qkv.dtype,), min_ndim=5)
        checks.optional(op, "the cache", stored, qkv.dtype, (*stored.shape[:2], 2, PAGE_TOKENS, widths[1]))
        if not 0 <= self.layer < stored.shape[1]:
            raise InputError(f"{op}: layer {self.layer} is outside the cache's 0 to {stored.shape[1] - 1}")
        if self.rotation:
            checks.rotation(op, self.rotation, qkv, self.heads.size)
        _check_step(op, self.cache, self.histories, qkv.shape[0])
        return (qkv.shape[0], widths[0]), qkv.dtype


@dataclass(frozen=True)
class Sample(Op):
    """Each sequence's next token, from its row of float32 `logits`; it is also noted in `cache.latest`.

    `backends.cpu.sampling` gives the rule. A row whose slot is -1, or past the live count, gives 0 and notes nothing.
    A row with a logit that is not finite gives -1 and notes 0.
    """

    logits: Tensor
    cache: Cache
    histories: Histories

    def check(self) -> tuple[Shape, str]:
        count = self.histories.sequences.count
        logits = checks.tensor("sample", "logits", self.logits, ("float32",), min_ndim=2)
        checks.optional("sample", "logits", logits, "float32", (count, logits.shape[1] or 1))
        _check_step("sample", self.cache, self.histories, count)
        return (count,), "int32"


def _check_step(op: str, cache: Cache, histories: Histories, tokens: int) -> None:
    count = histories.sequences.count
    checks.tensor(op, "the table of sequences", histories.sequences.table, ("int32",))
    checks.optional(op, "the histories' rows", histories.rows, "int32", (count, COLUMNS))
    checks.tensor(op, "the histories' pages", histories.pages, ("int32",))
    checks.optional(op, "the cache's tokens", cache.tokens, "int32", (*cache.keys_values.shape[:1], PAGE_TOKENS))
    checks.tensor(op, "the cache's latest tokens", cache.latest, ("int32",))
    if histories.decoding and tokens != count:
        raise InputError(f"{op}: a decoding step of {count} sequences needs as many rows, got {tokens}")
