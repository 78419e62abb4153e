"""PyTorch's arguments for convolution and pooling, turned into the ops, whose images have their channels last."""

import numbers
from collections.abc import Callable, Sequence

from warpnet.core import checks
from warpnet.core.ops.convolve import Convolve, Pair, PoolWindows, Slide
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

Sizes = int | Sequence[int]
"""One number for every axis of an image or a signal, or one for each."""


def per_axis(op: str, name: str, value: object, axes: int, least: int = 1) -> tuple[int, ...]:
    """`value` as an integer for each axis."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, axes) or not all(isinstance(v, numbers.Integral) and int(v) >= least for v in values):
        raise InputError(f"{op}: {name} must be an integer of at least {least}, or {axes} of them; got {value!r}")
    return tuple(map(int, values)) * (axes // len(values))


def _pair(values: Sequence[int], for_a_signal: int) -> Pair:
    return values[0] if len(values) == 2 else for_a_signal, values[-1]


def conv_slide(op: str, window: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Slide:
    """For a window of one axis or two."""
    strides, dilations = per_axis(op, "stride", stride, len(window)), per_axis(op, "dilation", dilation, len(window))
    if not isinstance(padding, str):
        totals = [2 * side for side in per_axis(op, "padding", padding, len(window), least=0)]
    elif padding == "valid" or (padding == "same" and max(strides) == 1):
        totals = [(size - 1) * apart * (padding == "same") for size, apart in zip(window, dilations, strict=True)]
    else:
        raise InputError(f"{op}: padding may be numbers, 'valid', or with a stride of 1 'same'; got {padding!r}")
    before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return Slide(_pair(strides, 1), _pair(before, 0), _pair(after, 0), _pair(dilations, 1))


def with_channels_last(op: str, x: Tensor, axes: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of a batch of images `[S, height, width, channels]`, for an `x` and a result in PyTorch's layout."""
    y = function(channels_last(op, "x", x, axes)).permute(0, 3, 1, 2)
    return y.reshape(*x.shape[: -axes - 1], y.shape[1], *y.shape[-axes:])


def channels_last(op: str, name: str, x: Tensor, axes: int) -> Tensor:
    """An image, a signal or a batch of either, whose channels come before its `axes` axes, as a batch of images."""
    if checks.tensor(op, name, x).ndim not in (axes + 1, axes + 2):
        wanted = "channels, length" if axes == 1 else "channels, height, width"
        raise InputError(f"{op}: {name} must be [batch, {wanted}] or [{wanted}], got shape {x.shape}")
    batch = x.shape[: -axes - 1] or (1,)
    return x.reshape(*batch, x.shape[-axes - 1], *_pair(x.shape[-axes:], 1)).permute(0, 2, 3, 1)


def convolve(
    axes: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slide: tuple[Sizes, Sizes | str, Sizes],
    groups: int,
    activation: str | None,
) -> Tensor:
    """`x` and the result have their channels last. `slide` is the stride, the padding and the dilation."""
    op = f"conv{axes}d"
    if checks.tensor(op, "weight", weight, (x.dtype,)).ndim != axes + 2:
        window = "length" if axes == 1 else "height, width"
        raise InputError(f"{op}: weight must be [out, in / groups, {window}], got shape {weight.shape}")
    moves, (count,) = conv_slide(op, weight.shape[2:], *slide), per_axis(op, "groups", groups, 1)
    return Convolve(x, channels_last(op, "weight", weight, axes), bias, moves, count, activation).run()


def pool(
    x: Tensor, mode: str, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1, ceil: bool = False
) -> Tensor:
    """`x` and the result have their channels last. With `ceil`, a last window may overhang the padding."""
    op = "max_pool2d" if mode == "max" else "avg_pool2d"
    window = _pair(per_axis(op, "kernel_size", size, 2), 1)
    per_axis(op, "padding", padding, 2, least=0)
    slide = conv_slide(op, window, window if stride is None else stride, padding, dilation)
    after = []
    for length, count, step, side, apart in zip(x.shape[1:], window, *(slide.stride, slide.before, slide.dilation)):  # noqa: B905
        if 2 * side > count:
            raise InputError(f"{op}: padding {padding} must be at most half of kernel_size {size}")
        free = length + 2 * side - (count - 1) * apart - 1
        more = -free % step if ceil else 0
        after.append(side + more * (free + more < length + side))  # as long as that window starts inside the image
    return PoolWindows(x, mode, window, Slide(slide.stride, slide.before, _pair(after, 0), slide.dilation)).run()


def by_planes(op: str, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of each channel of each image as an image of its own, which needs no transposing."""
    if checks.tensor(op, "x", x).ndim not in (3, 4):
        raise InputError(f"{op}: x must be [batch, channels, height, width] or one such image, got shape {x.shape}")
    y = function(x.flatten(0, -3)[..., None])
    return y.reshape(*x.shape[:-2], *y.shape[1:3])
