"""Ops that move elements without changing them."""

from dataclasses import dataclass

from warpnet.core import checks, dtypes
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class Select(Op):
    """A contiguous copy of a view of `x`: a slice or a transpose. `start` and `strides` count elements."""

    x: Tensor
    shape: Shape
    strides: Shape
    start: int = 0

    def check(self) -> list[Spec]:
        x = checks.tensor("select", "x", self.x, dtypes.PUBLIC)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = (self.start + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
        if 0 not in self.shape and not 0 <= low <= high < x.size:
            raise InputError(f"select: the view reaches from element {low} to {high} of {x.size}")
        return [Spec(self.shape, x.dtype)]

    def live_rows(self, meter: Meter) -> int | None:
        return None

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("select", 0, 2 * meter.live_bytes(*meter.results))


@dataclass(frozen=True)
class Concat(Op):
    """`tensors` joined along `axis`, which is not negative."""

    tensors: tuple[Tensor, ...]
    axis: int

    def check(self) -> list[Spec]:
        first = checks.tensor("concat", "tensor 0", self.tensors[0], dtypes.PUBLIC, self.axis + 1)
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for index, tensor in enumerate(self.tensors):
            shape = checks.tensor("concat", f"tensor {index}", tensor, (first.dtype,)).shape
            if len(shape) != first.ndim or (shape[: self.axis], shape[self.axis + 1 :]) != (before, after):
                raise InputError(f"concat: shapes {first.shape} and {shape} may differ only in axis {self.axis}")
        return [Spec((*before, sum(tensor.shape[self.axis] for tensor in self.tensors), *after), first.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("concat", 0, meter.moved(self.reads(), *self.tensors))
