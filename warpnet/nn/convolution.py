"""Layers for images `[batch, channels, height, width]` and signals `[batch, channels, length]`, as in PyTorch."""

import math
from collections.abc import Sequence

import numpy as np

from warpnet import ops
from warpnet.convert import tensor
from warpnet.core import checks, windows
from warpnet.core.tensor import Tensor
from warpnet.core.windows import Sizes
from warpnet.errors import InputError
from warpnet.nn.layers import require_sizes, uniform
from warpnet.nn.module import Module


class BatchNorm2d(Module):
    """Normalises each channel by the `running_mean` and `running_var` that training left. `momentum` is unused."""

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True) -> None:
        require_sizes("BatchNorm2d", num_features=num_features)
        checks.finite("BatchNorm2d", "eps", eps, minimum=0)
        self.num_features, self.eps = num_features, eps
        self.weight = tensor(np.ones(num_features)) if affine else None
        self.bias = tensor(np.zeros(num_features)) if affine else None
        self.running_mean, self.running_var = tensor(np.zeros(num_features)), tensor(np.ones(num_features))
        self.num_batches_tracked = tensor(0)

    def forward(self, x: Tensor) -> Tensor:
        """`(x - running_mean) / sqrt(running_var + eps) * weight + bias`, in float32."""
        shape = checks.tensor("BatchNorm2d", "x", x, (self.running_mean.dtype,)).shape
        if len(shape) != 4 or shape[1] != self.num_features:
            raise InputError(f"BatchNorm2d: x must be [batch, {self.num_features}, height, width], got shape {shape}")
        gain, shift = (vector[:, None, None] for vector in self._gain_and_shift())
        return (x.to(dtype="float32") * gain + shift).to(dtype=x.dtype)

    def _gain_and_shift(self, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + bias` is `x * gain + shift`. Both are float32."""
        mean, variance = (vector.to(dtype="float32") for vector in (self.running_mean, self.running_var))
        gain = (1 if self.weight is None else self.weight.to(dtype="float32")) / ops.sqrt(variance + self.eps)
        shift = (-mean if bias is None else bias.to(dtype="float32") - mean) * gain
        return gain, shift if self.bias is None else shift + self.bias.to(dtype="float32")


class _Conv(Module):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        layer = type(self).__name__
        require_sizes(layer, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise InputError(f"{layer}: groups {groups} must divide both {in_channels} and {out_channels} channels")
        self.kernel_size = windows.per_axis(layer, "kernel_size", kernel_size, self._axes)
        windows.conv_slide(layer, self.kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.stride, self.padding, self.dilation = stride, padding, dilation
        shape = in_channels // groups, *self.kernel_size
        self.weight = uniform(math.prod(shape) ** -0.5, out_channels, *shape)
        self.bias = uniform(math.prod(shape) ** -0.5, out_channels) if bias else None

    def forward(self, x: Tensor, *, activation: str | None = None) -> Tensor:
        """The convolution, its bias and an activation, as one op."""
        name = f"conv{self._axes}d"
        return windows.with_channels_last(name, x, self._axes, lambda images: self._slide(images, None, activation))

    def _slide(self, images: Tensor, norm: BatchNorm2d | None, activation: str | None) -> Tensor:
        """On images with their channels last, and with `norm` folded into the weight and the bias."""
        weight, bias = self.weight, self.bias
        if norm is not None:
            gain, shift = norm._gain_and_shift(bias)
            scaled = weight.to(dtype="float32") * gain[:, None, None, None]
            weight, bias = scaled.to(dtype=weight.dtype), shift.to(dtype=weight.dtype)
        slide = self.stride, self.padding, self.dilation
        return windows.convolve(self._axes, images, weight, bias, slide, self.groups, activation)


class Conv1d(_Conv):
    """`ops.conv1d`, whose `weight` is `[out_channels, in_channels / groups, kernel_size]`."""

    _axes = 1


class Conv2d(_Conv):
    """`ops.conv2d`, whose `weight` is `[out_channels, in_channels / groups, height, width]`."""

    _axes = 2


class Pool2d(Module):
    """What the two layers that pool over windows share."""

    _mode: str
    dilation: Sizes = 1
    ceil_mode = False

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        windows.per_axis(type(self).__name__, "kernel_size", kernel_size, 2)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        """One value for each window of each channel."""
        return windows.by_planes(type(self).__name__, x, self._slide)

    def _slide(self, images: Tensor) -> Tensor:
        """On images with their channels last."""
        return windows.pool(
            images, self._mode, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class MaxPool2d(Pool2d):
    """`ops.max_pool2d`."""

    _mode = "max"

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation, self.ceil_mode = dilation, ceil_mode


class AvgPool2d(Pool2d):
    """`ops.avg_pool2d`."""

    _mode = "mean"


class AdaptiveAvgPool2d(Module):
    """The means of as many windows as `output_size` says, which overlap where they do not divide an image evenly."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size, output_size)
        if len(sizes) != 2:
            raise InputError(f"AdaptiveAvgPool2d: output_size must be one size or two, got {output_size!r}")
        for size in sizes:
            require_sizes("AdaptiveAvgPool2d", output_size=1 if size is None else size)
        self.output_size = sizes

    def forward(self, x: Tensor) -> Tensor:
        """A size of None keeps that of `x`."""
        return windows.by_planes("AdaptiveAvgPool2d", x, self._means)

    def _means(self, planes: Tensor) -> Tensor:
        image = planes.shape[1:3]
        if 0 in image:
            raise InputError(f"AdaptiveAvgPool2d: an image of {image[0]} x {image[1]} pixels has no mean")
        counts = [count or size for count, size in zip(self.output_size, image, strict=True)]
        if counts == [1, 1]:
            return planes.mean((1, 2), keepdims=True)
        if not (image[0] % counts[0] or image[1] % counts[1]):
            return windows.pool(planes, "mean", (image[0] // counts[0], image[1] // counts[1]), None, 0)
        y = planes.to(dtype="float32")
        for axis, size, count in zip((1, 2), image, counts, strict=True):
            spans = (slice(index * size // count, -(-(index + 1) * size // count)) for index in range(count))
            y = ops.concat([y[(*[slice(None)] * axis, span)].mean(axis, keepdims=True) for span in spans], axis)
        return y.to(dtype=planes.dtype)
