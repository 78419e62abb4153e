"""The checks of convolution and of pooling over windows, in the manner of `cases.py`, with their formulas."""

import numpy as np
from hypothesis import strategies as st

from tests.ops import formulas
from tests.ops.cases import _ACTIVATION, _FLAG, _cases, _of
from tests.ops.formulas import NOISE, Expected, assert_matches
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.core import ops
from warpnet.core.ops.convolve import Slide


def taps(x, window, slide, padding=0.0):
    """For each pixel of the window: its row and column, and what it sees at each of the window's places."""
    (images, *image, channels), (top, left) = x.shape, slide.before
    sizes = [size + before + after for size, before, after in zip(image, slide.before, slide.after, strict=True)]
    padded = np.full((images, *sizes, channels), padding)
    padded[:, top : top + image[0], left : left + image[1]] = x
    rows, columns = (
        np.arange(0, sizes[axis] - (window[axis] - 1) * slide.dilation[axis], slide.stride[axis]) for axis in (0, 1)
    )
    for r, s in np.ndindex(*window):
        yield r, s, padded[:, rows + r * slide.dilation[0]][:, :, columns + s * slide.dilation[1]]


def convolution(x, weight, slide, groups=1):
    """The plain sums, in float64."""
    total = 0
    for r, s, seen in taps(x, weight.shape[1:3], slide):
        pairs = zip(np.split(seen, groups, 3), np.split(weight[:, r, s], groups), strict=True)
        total = total + np.concatenate([part @ matrix.T for part, matrix in pairs], 3)
    return total


def pooled(x, mode, window, slide):
    seen = np.stack([pixels for *_, pixels in taps(x, window, slide, -np.inf if mode == "max" else 0.0)])
    return Expected(seen.max(0)) if mode == "max" else Expected(seen.mean(0), NOISE * abs(seen).mean(0))


def _fitted(image, window, slide):
    """`image`, made large enough for the window."""
    axes = zip(image, window, slide.dilation, slide.before, slide.after, strict=True)
    return [max(size, (span - 1) * dilation + 1 - before - after) for size, span, dilation, before, after in axes]


def check_convolve(
    device,
    dtype,
    images,
    image,
    channels,
    outputs,
    window,
    slide=Slide(),  # noqa: B008
    groups=1,
    bias=False,
    activation=None,
    residual=False,
    seed=0,
    layout="plain",
):
    """`channels` and `outputs` are those of one group."""
    label = f"convolve {locals()}"
    make = Inputs(device, dtype, seed, layout)
    x = make.normal(images, *_fitted(image, window, slide), groups * channels)
    weight = make.normal(groups * outputs, *window, channels, deviation=(channels * window[0] * window[1]) ** -0.5)
    values, magnitudes = convolution(x, weight, slide, groups), convolution(abs(x), abs(weight), slide, groups)
    bias, residual = make.normal(groups * outputs) if bias else None, make.normal(*values.shape) if residual else None
    for term in (bias, residual):
        if term is not None:
            values, magnitudes = values + term, magnitudes + abs(term)
    op = ops.Convolve(*map(make.tensor, (x, weight, bias)), slide, groups, activation, make.tensor(residual))
    assert_matches(op.run(), formulas.activate(Expected(values, NOISE * magnitudes), activation), dtype, label)


def check_pool_windows(device, dtype, images, image, channels, mode, window, stride, padded, seed=0, layout="plain"):
    label = f"pool windows {locals()}"
    make, padding = Inputs(device, dtype, seed, layout), tuple(size // 2 * padded for size in window)
    slide = Slide(stride, padding, padding)
    x = make.normal(images, *_fitted(image, window, slide), channels, mean=-2)
    result = ops.PoolWindows(make.tensor(x), mode, window, slide).run()
    assert_matches(result, pooled(x, mode, window, slide), dtype, label)


def check_pixels(device, dtype, images, image, channels, as_bytes, seed=0, layout="plain"):
    label = f"pixels {locals()}"
    make, shape = Inputs(device, dtype, seed, layout), (images, *image, channels)
    x = make.random.integers(256, size=shape, dtype=np.uint8) if as_bytes else make.normal(*shape, dtype="float32")
    scale, offset = (make.normal(channels, dtype="float32") for _ in range(2))
    pixels = get_backend(device).upload(x) if as_bytes else make.tensor(x, "float32")
    result = ops.Pixels(pixels, make.tensor(scale, "float32"), make.tensor(offset, "float32"), dtype).run()
    assert_matches(result, Expected(x * scale + offset, NOISE * (abs(x * scale) + abs(offset))), dtype, label)


def _pairs(*values):
    return st.tuples(_of(*values), _of(*values))


_IMAGES = {"images": _of(2, 1, 3, 0), "image": _pairs(9, 1, 2, 7, 14, 17)}
CONVOLVE = _cases(
    **_IMAGES,
    channels=_of(8, 1, 3, 16, 33, 64, 72),
    outputs=_of(24, 1, 5, 64, 72),
    window=_pairs(3, 1, 2) | _of((7, 7), (1, 1), (1, 10)),
    slide=st.builds(Slide, _pairs(1, 2, 1, 3, 9), _pairs(1, 0, 3), _pairs(1, 0, 3), _pairs(1, 1, 2)) | st.just(Slide()),
    groups=_of(1, 1, 1, 2, 8),
    bias=_FLAG,
    activation=_ACTIVATION,
    residual=_FLAG,
)
POOL_WINDOWS = _cases(
    **_IMAGES,
    channels=_of(8, 1, 3, 64),
    mode=_of("max", "mean"),
    window=_pairs(3, 1, 2, 7),
    stride=_pairs(2, 1, 3),
    padded=_FLAG,
)
PIXELS = _cases(**_IMAGES, channels=_of(3, 1, 5), as_bytes=_FLAG)

_SMALL = {"images": 2, "image": (5, 6), "channels": 8, "window": (3, 2)}
CHECKS = {
    "convolve": (check_convolve, CONVOLVE, {**_SMALL, "outputs": 8, "bias": True, "residual": True}),
    "pixels": (check_pixels, PIXELS, {"images": 2, "image": (5, 6), "channels": 3, "as_bytes": False}),
    "pool_windows": (check_pool_windows, POOL_WINDOWS, {**_SMALL, "mode": "max", "stride": (2, 1), "padded": True}),
}
