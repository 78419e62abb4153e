"""Attention's output gate, whose projection gives a query and then a gate for each head, and then keys and values."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import Heads
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter
from warpnet.core.tensor import Tensor


@dataclass(frozen=True)
class DropGates(Op):
    """The queries, keys and values of `projected`, side by side."""

    projected: Tensor
    heads: Heads

    def check(self) -> list[Spec]:
        rows = _check_projected("drop gates", self.projected, self.heads)
        return [Spec((rows, sum(self.heads.widths)), self.projected.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("drop gates", 0, 2 * meter.live_bytes(*meter.results))


@dataclass(frozen=True)
class ApplyGates(Op):
    """`mixed * sigmoid(gates)`, where `mixed` is what attention made of the rest of `projected`."""

    projected: Tensor
    heads: Heads
    mixed: Tensor

    def check(self) -> list[Spec]:
        shape = _check_projected("apply gates", self.projected, self.heads), self.heads.widths[0]
        checks.optional("apply gates", "attention's result", self.mixed, self.projected.dtype, shape)
        return [Spec(shape, self.projected.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("apply gates", 2, 3 * meter.live_bytes(*meter.results))


def _check_projected(op: str, projected: Tensor, heads: Heads) -> int:
    """Returns its rows."""
    rows = checks.tensor(op, "the projection", projected, min_ndim=2).shape[0]
    checks.optional(op, "the projection", projected, projected.dtype, (rows, heads.widths[0] + sum(heads.widths)))
    return rows
