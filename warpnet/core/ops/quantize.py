"""Makes the data of a quantised matrix."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import WeightFormat
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class Quantize(Op):
    """The `data` of a `Quantized` in `format` that is close to `weight`.

    A calibrated format needs `importance`, float32 `[columns]` and positive: what a squared error in each column costs.
    """

    weight: Tensor
    format: WeightFormat
    importance: Tensor | None = None

    def check(self) -> list[Spec]:
        weight = checks.tensor("quantize", "weight", self.weight, min_ndim=2)
        if weight.ndim != 2 or not weight.size:
            raise InputError(f"quantize: weight must be a matrix with elements, got shape {weight.shape}")
        if self.format.calibrated != (self.importance is not None):
            raise InputError(
                f"quantize: {self.format.name} takes {'an' if self.format.calibrated else 'no'} importance"
            )
        checks.optional("quantize", "importance", self.importance, "float32", weight.shape[1:])
        return [Spec(self.format.data_shape(weight.shape), "uint8")]

    def cost(self, meter: Meter) -> Cost:
        name = f"quantize to {self.format.name}"
        return Cost(name, shape_text(*self.weight.shape), "float32", 0, meter.moved(self.reads()))
