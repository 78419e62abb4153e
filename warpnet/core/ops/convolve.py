"""Ops that slide a window over images `[S, height, width, channels]`. A signal in one dimension has a height of 1."""

import math
from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, shape_text
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

Pair = tuple[int, int]
"""A number for the height, and one for the width."""

_MOST_PIXELS = 1 << 24  # along one axis, with its padding


@dataclass(frozen=True)
class Slide:
    """How a window moves over an image that has been padded `before` and `after` its pixels."""

    stride: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def places(self, op: str, image: tuple[int, ...], window: tuple[int, ...]) -> Pair:
        """How many places a window of this height and width takes, down and across an image."""
        if min(*self.stride, *self.dilation, *window) < 1 or min(*self.before, *self.after) < 0:
            raise InputError(
                f"{op}: the kernel's size {window}, stride {self.stride} and dilation {self.dilation} must be "
                f"positive, and the padding {self.before} not negative"
            )
        padded = [size + sum(sides) for size, *sides in zip(image, self.before, self.after, strict=True)]
        if max(*padded, *self.stride, *self.dilation) > _MOST_PIXELS:
            raise InputError(f"{op}: a padded size, a stride and a dilation can be at most {_MOST_PIXELS:,}")
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, self.dilation, strict=True)]
        if 0 in image or any(span > size for span, size in zip(spans, padded, strict=True)):
            raise InputError(f"{op}: the kernel spans {shape_text(*spans)}, but the input is {shape_text(*image)}")
        return (padded[0] - spans[0]) // self.stride[0] + 1, (padded[1] - spans[1]) // self.stride[1] + 1


@dataclass(frozen=True)
class Convolve(Op):
    """`activation(convolution + bias + residual)`, for a weight `[out, height, width, channels / groups]`.

    The padding is zeros. Unlike in `Linear`, the residual comes before the activation, as a ResNet has it.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    slide: Slide = Slide()
    groups: int = 1
    activation: str | None = None
    residual: Tensor | None = None

    def check(self) -> list[Spec]:
        x = checks.tensor("conv", "x", self.x, min_ndim=4)
        weight = checks.tensor("conv", "weight", self.weight, (x.dtype,), min_ndim=4)
        (images, *image, channels), (outputs, *window, taken) = x.shape, weight.shape
        if self.groups < 1 or outputs % self.groups:
            raise InputError(f"conv: the weight's {outputs} output channels do not divide into {self.groups} groups")
        if not channels or taken * self.groups != channels:
            raise InputError(f"conv: the weight takes {taken * self.groups} input channels, but x has {channels}")
        shape = (images, *self.slide.places("conv", tuple(image), tuple(window)), outputs)
        checks.optional("conv", "bias", self.bias, x.dtype, (outputs,))
        checks.optional("conv", "residual", self.residual, x.dtype, shape)
        checks.activation("conv", self.activation)
        return [Spec(shape, x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        m, n, k = math.prod(meter.shape[:-1]), self.weight.shape[0], math.prod(self.weight.shape[1:])
        window = "x".join(map(str, self.weight.shape[1:3]))
        name = fused_name(f"conv {window}", None if self.residual is None else "residual", self.activation)
        skipped = max(meter.live_bytes(self.x) - m * self.groups * self.weight.nbytes // max(n, 1), 0)  # by a stride
        nbytes = meter.moved(self.reads(), self.x, self.residual) - skipped
        return Cost(name, shape_text(m, n, k), self.x.dtype, 2 * m * n * k, nbytes)


@dataclass(frozen=True)
class PoolWindows(Op):
    """The "max" or the "mean" of each window. Padding never wins a maximum, and counts as zeros in a mean."""

    x: Tensor
    mode: str
    window: Pair
    slide: Slide

    def check(self) -> list[Spec]:
        op = "max_pool2d" if self.mode == "max" else "avg_pool2d"
        images, *image, channels = checks.tensor(op, "x", self.x, min_ndim=4).shape
        return [Spec((images, *self.slide.places(op, tuple(image), self.window), channels), self.x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        name = f"{self.mode} pool {self.window[0]}x{self.window[1]}"
        return meter.elementwise(name, math.prod(self.window), meter.moved(self.reads(), self.x))


@dataclass(frozen=True)
class Pixels(Op):
    """Images of uint8 or float32 as `pixel * scale + offset`, in `dtype`. Both vectors are float32 `[channels]`."""

    pixels: Tensor
    scale: Tensor
    offset: Tensor
    dtype: str

    def check(self) -> list[Spec]:
        shape = checks.tensor("pixels", "pixels", self.pixels, ("uint8", "float32"), min_ndim=4).shape
        checks.optional("pixels", "scale", self.scale, "float32", shape[3:])
        checks.optional("pixels", "offset", self.offset, "float32", shape[3:])
        return [Spec(shape, self.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("pixels", 2, meter.moved(self.reads(), self.pixels))
