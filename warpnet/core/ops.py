"""The ops that every model is written in. `backends.cpu.maths` defines what each one computes.

An op is a record of its arguments. `run` checks them, then executes the op or, if an input is being recorded, notes
it on that input's tape. Fusion is stated in arguments; a backend may use one kernel or several.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from warpnet.core import checks, dtypes
from warpnet.core.operands import POOLING_MODES, Heads, Norm, Quantized, Rotation, Sequences
from warpnet.core.paging import Cache, Histories
from warpnet.core.tap import TAP
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in
from warpnet.errors import InputError, InputTypeError

_RECORDS = (Norm, Sequences, Rotation, Cache, Histories, Quantized)


class Op:
    """Base class of the ops."""

    def check(self) -> tuple[Shape, str]:
        """Refuse bad arguments, and return the result's shape and dtype."""
        raise NotImplementedError

    def inputs(self) -> list[Tensor]:
        """Every tensor that the op reads, and any cache that it writes."""
        return _gather(vars(self).values(), [])

    def run(self) -> Tensor:
        """The op's result."""
        shape, dtype = self.check()
        inputs = self.inputs()
        backend = inputs[0]._backend
        if any(tensor._backend is not backend for tensor in inputs):
            devices = " and ".join(sorted({tensor.device for tensor in inputs}))
            raise InputError(f"{type(self).__name__.lower()}: tensors are on {devices}; move them with .to(device=...)")
        tapes = [tensor._memory.tape for tensor in inputs if isinstance(tensor._memory, Symbol)]
        if not tapes:
            return backend.execute(self) if (tap := TAP.get()) is None else tap.execute(backend, self)
        tape = tapes[0]
        if not tape or any(other is not tape for other in tapes):
            raise InputError("a tensor recorded by warpnet.graph was used outside that call; return it instead")
        result = stand_in(shape, dtype, backend, tape)
        tape.append((self, result))
        return result


def _gather(values: Iterable[Any], tensors: list[Tensor]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple):
            _gather(value, tensors)
        elif isinstance(value, _RECORDS):
            _gather(vars(value).values(), tensors)
    return tensors


def _broadcast(op: str, a: Shape, b: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        raise InputError(f"{op}: shapes {a} and {b} do not broadcast together") from None


@dataclass(frozen=True)
class Linear(Op):
    """`activation(x @ weight.T + bias) + residual`.

    A gated weight stacks the gate's rows on the up projection's, and gives `activation(gate) * up`, half as wide.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None
    gated: bool = False

    def check(self) -> tuple[Shape, str]:
        x = checks.tensor("linear", "x", self.x, min_ndim=1)
        weight = checks.tensor("linear", "weight", self.weight, (x.dtype,))
        if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
            raise InputError(
                f"linear: x has shape {x.shape}, so weight must be (out, {x.shape[-1]}); got {weight.shape}"
            )
        width = weight.shape[0]
        if self.gated and width % 2:
            raise InputError(f"linear: a gated weight needs an even number of rows, got shape {weight.shape}")
        shape = (*x.shape[:-1], width // 2 if self.gated else width)
        checks.optional("linear", "bias", self.bias, x.dtype, (width,))
        checks.optional("linear", "residual", self.residual, x.dtype, shape)
        checks.activation("linear", self.activation)
        return shape, x.dtype


@dataclass(frozen=True)
class Matmul(Op):
    """`a @ b` by NumPy's rules: leading axes broadcast, and a vector loses its axis."""

    a: Tensor
    b: Tensor

    def check(self) -> tuple[Shape, str]:
        a = checks.tensor("matmul", "a", self.a, min_ndim=1)
        b = checks.tensor("matmul", "b", self.b, (a.dtype,), min_ndim=1)
        if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise InputError(f"matmul: the inner sizes of shapes {a.shape} and {b.shape} differ")
        columns = b.shape[-1:] if b.ndim > 1 else ()
        return (*_broadcast("matmul", a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), a.dtype


@dataclass(frozen=True)
class Map(Op):
    """`activation(x <combine> other)` element by element, in `dtype`. `combine` is "add" or "multiply"."""

    x: Tensor
    combine: str | None = None
    other: Tensor | float | None = None
    activation: str | None = None
    dtype: str | None = None

    def check(self) -> tuple[Shape, str]:
        op = self.activation or self.combine or "to"
        x = checks.tensor(op, "x", self.x, dtypes.FLOATS if self.activation else dtypes.PUBLIC)
        checks.activation(op, self.activation)
        shape = x.shape
        if isinstance(self.other, numbers.Real):
            if x.dtype == "int32" and not (isinstance(self.other, numbers.Integral) and abs(self.other) < 2**31):
                raise InputTypeError(f"{op}: {self.other!r} is not an int32 like the tensor; use .to(dtype=...) first")
        elif self.combine:
            shape = _broadcast(op, shape, checks.tensor(op, "the second operand", self.other, (x.dtype,)).shape)
        return shape, self.dtype or x.dtype


@dataclass(frozen=True)
class Softmax(Op):
    """Softmax over the last axis. A row of nothing but -inf gives zeros."""

    x: Tensor

    def check(self) -> tuple[Shape, str]:
        x = checks.tensor("softmax", "x", self.x, min_ndim=1)
        return x.shape, x.dtype


@dataclass(frozen=True)
class Normalize(Op):
    """`norm(x + residual)`."""

    x: Tensor
    norm: Norm
    residual: Tensor | None = None

    def check(self) -> tuple[Shape, str]:
        op = f"{self.norm.kind}_norm"
        x = checks.tensor(op, "x", self.x, min_ndim=1)
        checks.norm(op, self.norm, x.dtype, x.shape[-1])
        checks.optional(op, "residual", self.residual, x.dtype, x.shape)
        return x.shape, x.dtype


@dataclass(frozen=True)
class Embed(Op):
    """`norm(sum(table[ids]))` over one to three `(table, ids)` lookups. The caller checks that ids are in range.

    A `dtype` of "float32" gives the sum unrounded, and allows no norm.
    """

    lookups: tuple[tuple[Tensor, Tensor], ...]
    norm: Norm | None = None
    dtype: str | None = None

    def check(self) -> tuple[Shape, str]:
        first = checks.tensor("embedding", "the table", self.lookups[0][0], min_ndim=2)
        shape = checks.tensor("embedding", "ids", self.lookups[0][1], ("int32",)).shape
        for table, ids in self.lookups:
            checks.optional("embedding", "the table", table, first.dtype, (table.shape[0], first.shape[-1]))
            checks.optional("embedding", "ids", ids, "int32", shape)
        if self.norm:
            checks.norm("embedding", self.norm, first.dtype, first.shape[1])
        if self.dtype is not None and (self.dtype != "float32" or self.norm):
            raise InputError(f"embedding: dtype can only be float32, and then without a norm; got {self.dtype!r}")
        return (*shape, first.shape[1]), self.dtype or first.dtype


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * q @ k.T + bias) @ v` within each sequence, as `[T, heads.count * heads.size]`.

    `qkv` is three `[T, width]` tensors, or one that holds them side by side. Sequences of equal length may have more
    or fewer keys than queries; the last query then lines up with the last key. A query sees the keys less than
    `window` positions away, only those up to its own position if `causal`, and gives zeros if it sees none.
    `relative_bias` is float32 `[heads.count, 2R + 1]`, indexed by `R + clip(key - query, -R, R)`.
    """

    qkv: tuple[Tensor, ...]
    heads: Heads
    sequences: Sequences
    causal: bool = False
    scale: float | None = None
    window: int | None = None
    relative_bias: Tensor | None = None

    @property
    def score_scale(self) -> float:
        """`scale`, or its default."""
        return 1 / math.sqrt(self.heads.size) if self.scale is None else float(self.scale)

    def operands(self) -> list[tuple[Tensor, int]]:
        """The tensor and first column of the queries, the keys and the values."""
        if len(self.qkv) == 3:
            return [(tensor, 0) for tensor in self.qkv]
        queries, keys, _ = self.heads.widths
        return [(self.qkv[0], column) for column in (0, queries, queries + keys)]

    def check(self) -> tuple[Shape, str]:
        heads, first = self.heads, checks.tensor("attention", "q", self.qkv[0], min_ndim=2)
        checks.attention("attention", heads, self.scale, self.window)
        widths = heads.widths if len(self.qkv) == 3 else (sum(heads.widths),)
        for name, tensor, width in zip("qkv", self.qkv, widths, strict=False):
            checks.optional("attention", name, tensor, first.dtype, (tensor.shape[0], width))
        if self.relative_bias is not None:
            shape = (heads.count, self.relative_bias.shape[-1] | 1)
            checks.optional("attention", "relative_bias", self.relative_bias, "float32", shape)
        return (first.shape[0], heads.widths[0]), first.dtype


@dataclass(frozen=True)
class Rotary(Op):
    """Joined queries, keys and values, after the `rotation` of the first two."""

    qkv: Tensor
    heads: Heads
    rotation: Rotation

    def check(self) -> tuple[Shape, str]:
        qkv = checks.tensor("rotary", "qkv", self.qkv, min_ndim=2)
        checks.optional("rotary", "qkv", qkv, qkv.dtype, (qkv.shape[0], sum(self.heads.widths)))
        checks.rotation("rotary", self.rotation, qkv, self.heads.size)
        return qkv.shape, qkv.dtype


@dataclass(frozen=True)
class Pool(Op):
    """One float32 row for each sequence of `x`: the result of each mode, side by side.

    A packed batch may name a number of leading tokens for every mode to skip. `weighted_mean` weighs a token by its
    place in the whole sequence, from 1. A sequence with no tokens left gives zeros.
    """

    x: Tensor
    sequences: Sequences
    modes: tuple[str, ...]

    def check(self) -> tuple[Shape, str]:
        x = checks.tensor("pool", "x", self.x, min_ndim=2)
        if not self.modes or not set(self.modes) <= set(POOLING_MODES):
            raise InputError(f"pool: modes {self.modes} are not among {', '.join(POOLING_MODES)}")
        return (self.sequences.count, len(self.modes) * x.shape[1]), "float32"


@dataclass(frozen=True)
class Patches(Op):
    """Images `[S, height, width, channels]` cut into square patches, one row each, as `pixel * scale + offset`.

    Each image's rows start with a row of zeros for its class token. A row is ordered by y, x and channel, so a
    `Linear` over it is the patch convolution. `scale` and `offset` are float32 `[channels]`.
    """

    pixels: Tensor
    size: int
    scale: Tensor
    offset: Tensor
    dtype: str

    def check(self) -> tuple[Shape, str]:
        pixels = checks.tensor("patches", "pixels", self.pixels, ("uint8", "float32"), min_ndim=4)
        images, height, width, channels = pixels.shape
        checks.optional("patches", "scale", self.scale, "float32", (channels,))
        checks.optional("patches", "offset", self.offset, "float32", (channels,))
        rows = 1 + (height // self.size) * (width // self.size)
        return (images * rows, self.size * self.size * channels), self.dtype
