"""The one op in which devices hear from one another."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter
from warpnet.core.tensor import Tensor


@dataclass(frozen=True)
class AllReduce(Op):
    """The sum of float32 `x` over linked GPUs, all of which run this op. Each gets the same bits."""

    x: Tensor

    def check(self) -> list[Spec]:
        return [Spec(checks.tensor("all-reduce", "x", self.x, ("float32",)).shape, "float32")]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("all-reduce", 1, meter.moved(self.reads(), self.x))
