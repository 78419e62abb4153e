"""Convolution and pooling, as sums and maxima over the pixels of a window."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from warpnet.backends.numpy.activations import activate
from warpnet.backends.numpy.rows import Read, upcast
from warpnet.core.dtypes import Array
from warpnet.core.ops.convolve import Convolve, Pixels, PoolWindows, Slide

_MOST_COPIED = 1 << 22  # elements of windows that are laid out as a matrix at once


def convolve(op: Convolve, read: Read) -> Array:
    """A few lines of the result at a time, as a product of their windows and the weight."""
    windows = _windows(upcast(read(op.x)), op.weight.shape[1:3], op.slide, 0)
    outputs, *window, taken = op.weight.shape
    weight = upcast(read(op.weight)).reshape(op.groups, outputs // op.groups, -1).swapaxes(1, 2)
    out = np.empty((*windows.shape[:3], outputs), np.float32)
    step = max(1, _MOST_COPIED // windows[0, 0].size)
    for image, result in zip(windows, out, strict=True):
        for top in range(0, len(image), step):
            lines = image[top : top + step]
            by_group = np.moveaxis(lines.reshape(*lines.shape[:2], *window, op.groups, taken), 4, 0)
            sums = by_group.reshape(op.groups, -1, weight.shape[1]) @ weight
            result[top : top + step] = sums.swapaxes(0, 1).reshape(*lines.shape[:2], outputs)
    for term in (op.bias, op.residual):
        if term is not None:
            out += upcast(read(term))
    return activate(out, op.activation)


def pool_windows(op: PoolWindows, read: Read) -> Array:
    """One pixel of every window at a time."""
    combine, padding = (np.maximum, -np.inf) if op.mode == "max" else (np.add, 0)
    windows = _windows(upcast(read(op.x)), op.window, op.slide, padding)
    out: Array = windows[:, :, :, 0, 0].copy()
    for y, x in list(np.ndindex(*op.window))[1:]:
        combine(out, windows[:, :, :, y, x], out=out)
    return out if op.mode == "max" else out / (op.window[0] * op.window[1])


def pixels(op: Pixels, read: Read) -> Array:
    """Bytes become float32 in the product."""
    scaled: Array = read(op.pixels) * read(op.scale) + read(op.offset)
    return scaled


def _windows(x: Array, window: tuple[int, ...], slide: Slide, padding: float) -> Array:
    """A view `[S, down, across, window's height, window's width, channels]`."""
    if any(slide.before + slide.after):
        x = np.pad(x, ((0, 0), *zip(slide.before, slide.after, strict=True), (0, 0)), constant_values=padding)
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(window, slide.dilation, strict=True))
    every = np.moveaxis(sliding_window_view(x, spans, (1, 2)), 3, 5)
    return np.asarray(every[:, :: slide.stride[0], :: slide.stride[1], :: slide.dilation[0], :: slide.dilation[1]])
