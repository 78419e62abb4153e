"""Ops along the middle axis of `[outer, length, inner]`, a shape that any axis of any tensor can be given."""

from dataclasses import dataclass

from warpnet.core import checks, dtypes
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class Reduce(Op):
    """The "sum", "mean", "max" or "argmax", `[outer, inner]`. `dtype` is by default that of `x`; an argmax is int32.

    As in NumPy, a NaN beats every number and the first of equal maxima wins.
    """

    x: Tensor
    mode: str
    dtype: str | None = None

    def check(self) -> list[Spec]:
        x = checks.tensor(self.mode, "x", self.x, dtypes.FLOATS if self.mode == "mean" else dtypes.PUBLIC, min_ndim=3)
        outer, length, inner = x.shape
        if self.mode in ("max", "argmax") and not length:
            raise InputError(f"{self.mode}: the axis is empty, so it has no maximum")
        if self.mode == "argmax" and length > 2**31:
            raise InputError(f"argmax: an int32 cannot count {length:,} elements; take it along a shorter axis")
        return [Spec((outer, inner), "int32" if self.mode == "argmax" else self.dtype or x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        shape = meter.shape[0], *self.x.shape[1:]
        flops = shape[0] * shape[1] * shape[2]
        return Cost(self.mode, shape_text(*shape), self.x.dtype, flops, meter.moved(self.reads(), self.x))


@dataclass(frozen=True)
class Cumsum(Op):
    """Running sums."""

    x: Tensor

    def check(self) -> list[Spec]:
        x = checks.tensor("cumsum", "x", self.x, dtypes.PUBLIC, min_ndim=3)
        return [Spec(x.shape, x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("cumsum", 1, meter.moved(self.reads(), self.x))
