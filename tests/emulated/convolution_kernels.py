"""Stand-ins for the kernels that slide a window; see kernels.py."""

import numpy as np

from tests.ops.convolution_cases import convolution, pooled
from warpnet.core.ops.convolve import Slide


def _geometry(p, channels):
    """The images, the window, and the slide that gives just the places that the params name."""

    def both(field):
        return getattr(p, f"down_{field}"), getattr(p, f"across_{field}")

    size, places, window, stride, dilation, before = map(
        both, ("size", "places", "window", "stride", "dilation", "before")
    )
    after = [
        max((places[i] - 1) * stride[i] + (window[i] - 1) * dilation[i] + 1 - before[i] - size[i], 0) for i in (0, 1)
    ]
    x = p.read(p.x, p.images, *size, channels, strides=(size[0] * p.down_pitch, *both("pitch"), 1))
    return x, window, Slide(stride, before, tuple(after), dilation)


def _conv(p):
    x, window, slide = _geometry(p, p.groups * p.channels)
    if p.name not in ("conv_direct", "conv_simt"):
        assert p.x % 16 == p.weight % 16 == p.channels % 8 == p.across_pitch % 8 == p.down_pitch % 8 == 0
    if p.name not in ("conv_direct", "conv_simt", "conv_mma"):
        assert p.groups == 1 and p.outputs % 8 == p.bias % 16 == p.residual % 16 == p.out % 16 == 0
        assert p.blocks > 0 and p.blocks % p.splits == 0 and max(slide.stride) <= 8
    log = p.early_reads if p.weight_is_constant else None
    y = convolution(x, p.read(p.weight, p.groups * p.outputs, *window, p.channels, log=log), slide, p.groups)
    assert y.shape[1:3] == (p.down_places, p.across_places)
    p.write(p.out, p.activated(y + p.read(p.bias, y.shape[3], absent=0) + p.read(p.residual, *y.shape, absent=0)))


def _windows(p):
    x, window, slide = _geometry(p, p.channels)
    p.write(p.out, pooled(x, "mean" if p.mean else "max", window, slide).values)


def _stack(p):
    x = p.view(p.x, (p.images, p.height, p.width, p.channels), "float16")  # any 16 bits
    x = np.pad(x, ((0, 0), (p.top, p.out_height * p.lines), (p.left, p.out_width), (0, 0)))
    lines = x[:, : p.out_height * p.lines, : p.out_width].reshape(p.images, p.out_height, p.lines, p.out_width, -1)
    out = np.zeros((p.images, p.out_height, p.out_width, p.depth), x.dtype)
    out[..., : p.lines * p.channels] = lines.swapaxes(2, 3).reshape(*out.shape[:3], -1)
    p.write(p.out, out, "float16")


def _pixels(p):
    pixels = p.read(p.pixels, p.count // p.channels, p.channels, dtype="uint8" if p.are_bytes else "float32")
    scale, offset = (p.read(address, p.channels, dtype="float32") for address in (p.scale, p.offset))
    p.write(p.out, pixels * scale + offset)


KERNELS = {"pixels": _pixels, "conv": _conv, "windows": _windows, "stack": _stack}
