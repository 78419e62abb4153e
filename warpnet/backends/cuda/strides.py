"""Strides, in elements, for the one kernel that reads views and broadcasts."""

import math

from warpnet.core.tensor import Shape
from warpnet.errors import UnsupportedError

_MAX_RANK = 8  # MapParams::kMaxRank in csrc/api.h


def broadcast_strides(shape: Shape, target: Shape) -> Shape:
    """The strides with which a contiguous tensor of `shape` is read as one of `target`."""
    own = tuple(0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    return (0,) * (len(target) - len(shape)) + own


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether a view's elements lie end to end, in row-major order."""
    expected = broadcast_strides(shape, shape)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, expected, strict=True))


def merge_axes(shape: Shape, strides: tuple[Shape, Shape]) -> tuple[Shape, tuple[Shape, Shape]]:
    """The same walk over two operands with as few axes as possible, since each costs a division."""
    axes: list[tuple[int, int, int]] = []
    for size, a, b in zip(shape, *strides, strict=True):
        if axes and axes[-1][1:] == (a * size, b * size):
            axes[-1] = (axes[-1][0] * size, a, b)
        elif size != 1:
            axes.append((size, a, b))
    if len(axes) > _MAX_RANK:
        raise UnsupportedError(
            f"a view or broadcast of shape {shape} has more than {_MAX_RANK} separate axes; copy it first"
        )
    sizes, a_strides, b_strides = (tuple(axis[field] for axis in axes) for field in range(3))
    return sizes, (a_strides, b_strides)
