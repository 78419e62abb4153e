"""The layer that slides over images."""

from dataclasses import dataclass

from warpnet.core import ops
from warpnet.core.ops.convolve import Slide
from warpnet.core.tensor import Tensor


@dataclass(frozen=True)
class Convolution:
    """The constant arguments of `ops.Convolve`."""

    weight: Tensor
    bias: Tensor | None
    slide: Slide
    activation: str | None = None

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return ops.Convolve(x, self.weight, self.bias, self.slide, 1, self.activation, residual).run()
