"""Ops on whole rows: softmax, norms, embeddings and pooling."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import POOLING_MODES, Matrix, Norm, Quantized, Sequences
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, norm_flops, norm_name, row_bytes, shape_text, whole_bytes
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

_SOFTMAX_FLOPS = 5  # for each element


@dataclass(frozen=True)
class Softmax(Op):
    """Softmax over the last axis, or its logarithm. A row of nothing but -inf gives zeros, or their logarithm."""

    x: Tensor
    log: bool = False

    @property
    def name(self) -> str:
        """As `warpnet.ops` has it."""
        return "log_softmax" if self.log else "softmax"

    def check(self) -> list[Spec]:
        x = checks.tensor(self.name, "x", self.x, min_ndim=1)
        return [Spec(x.shape, x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise(self.name, _SOFTMAX_FLOPS, meter.moved(self.reads(), self.x))


@dataclass(frozen=True)
class Normalize(Op):
    """`norm(x + residual)`."""

    x: Tensor
    norm: Norm
    residual: Tensor | None = None

    def check(self) -> list[Spec]:
        op = f"{self.norm.kind}_norm"
        x = checks.tensor(op, "x", self.x, min_ndim=1)
        checks.norm(op, self.norm, x.dtype, x.shape[-1])
        checks.optional(op, "residual", self.residual, x.dtype, x.shape)
        return [Spec(x.shape, x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        adds = self.residual is not None
        name = fused_name("residual" if adds else None, norm_name(self.norm))
        return meter.elementwise(name, norm_flops(self.norm) + adds, meter.moved(self.reads(), self.x, self.residual))


@dataclass(frozen=True)
class Embed(Op):
    """`norm(sum(table[ids]))` over one to three `(table, ids)` lookups. The caller checks that ids are in range.

    A `dtype` of "float32" gives the sum unrounded, and allows no norm. A quantised table needs that dtype.
    """

    lookups: tuple[tuple[Matrix, Tensor], ...]
    norm: Norm | None = None
    dtype: str | None = None

    def check(self) -> list[Spec]:
        first = checks.matrix("embedding", "the table", self.lookups[0][0], min_ndim=2)
        shape = checks.tensor("embedding", "ids", self.lookups[0][1], ("int32",)).shape
        for table, ids in self.lookups:
            checks.matrix("embedding", "the table", table, first.dtype, min_ndim=2)
            if table.shape != (wanted := (table.shape[0], first.shape[-1])):
                raise InputError(f"embedding: the table must have shape {wanted}, got {table.shape}")
            if isinstance(table, Quantized) and self.dtype != "float32":
                raise InputError("embedding: a quantised table needs the dtype float32")
            checks.optional("embedding", "ids", ids, "int32", shape)
        if self.norm:
            checks.norm("embedding", self.norm, first.dtype, first.shape[1])
        if self.dtype is not None and (self.dtype != "float32" or self.norm):
            raise InputError(f"embedding: dtype can only be float32, and then without a norm; got {self.dtype!r}")
        return [Spec((*shape, first.shape[1]), self.dtype or first.dtype)]

    def cost(self, meter: Meter) -> Cost:
        nbytes = meter.live_bytes(*meter.results, *(ids for _, ids in self.lookups))
        nbytes += whole_bytes(self.norm.vectors if self.norm else [])
        for table, ids in self.lookups:
            nbytes += min(meter.distinct(ids), table.shape[0]) * table.nbytes // max(table.shape[0], 1)
        first = self.lookups[0][0]
        name = f"{first.format.name} embed" if isinstance(first, Quantized) else "embed"
        flops_each = len(self.lookups) - 1 + norm_flops(self.norm)
        return meter.elementwise(fused_name(name, norm_name(self.norm)), flops_each, nbytes)


@dataclass(frozen=True)
class Gather(Op):
    """The `rows` of the matrix `x`: those of a step that go on to have logits."""

    x: Tensor
    rows: Tensor

    def check(self) -> list[Spec]:
        return Embed(((self.x, self.rows),)).check()

    def live_rows(self, meter: Meter) -> int | None:
        return meter.live.outputs if meter.live else None

    def cost(self, meter: Meter) -> Cost:
        count, width = self.live_rows(meter) or self.rows.size, self.x.shape[1]
        return Cost("gather", shape_text(count, width), self.x.dtype, 0, 2 * count * row_bytes(self.x))


@dataclass(frozen=True)
class Pool(Op):
    """One float32 row for each sequence of `x`: the result of each mode, side by side.

    A packed batch may name a number of leading tokens for every mode to skip. `weighted_mean` weighs a token by its
    position in the whole sequence, from 1. A sequence with no tokens left gives zeros.
    """

    x: Tensor
    sequences: Sequences
    modes: tuple[str, ...]

    def check(self) -> list[Spec]:
        x = checks.tensor("pool", "x", self.x, min_ndim=2)
        if not self.modes or not set(self.modes) <= set(POOLING_MODES):
            raise InputError(f"pool: modes {self.modes} are not among {', '.join(POOLING_MODES)}")
        return [Spec((self.sequences.count, len(self.modes) * x.shape[1]), "float32")]

    def live_rows(self, meter: Meter) -> int | None:
        return len(meter.live.lengths) if meter.live else None

    def cost(self, meter: Meter) -> Cost:
        count = self.live_rows(meter) or self.sequences.count
        tokens, width = meter.rows or self.x.shape[0], self.x.shape[1]
        sums = sum(mode not in ("first", "last") for mode in self.modes)
        rows_read = tokens if sums else min(count * len(self.modes), tokens)
        nbytes = rows_read * row_bytes(self.x) + count * row_bytes(meter.results[0])
        name = f"pool {', '.join(self.modes)}"
        return Cost(name, shape_text(tokens, width), self.x.dtype, sums * tokens * width, nbytes)
