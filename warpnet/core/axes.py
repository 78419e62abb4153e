"""What a tensor's methods do along its axes: indexing, transposing, splitting and reducing."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

from warpnet.core.ops import Reduce, Select
from warpnet.core.tensor import Axes, Shape, Tensor
from warpnet.errors import InputError, InputIndexError, InputTypeError


def axis_of(op: str, axis: object, shape: Shape) -> int:
    """`axis`, counted from the front."""
    if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
        raise InputTypeError(f"{op}: an axis must be an integer, got {axis!r}")
    if not -len(shape) <= int(axis) < len(shape):
        raise InputIndexError(f"{op}: shape {shape} has no axis {axis}")
    return int(axis) % len(shape)


def around(x: Tensor, start: int, stop: int) -> Tensor:
    """`x` as `[outer, length, inner]`, whose middle axis is those from `start` to `stop`."""
    return x.reshape(*map(math.prod, (x.shape[:start], x.shape[start:stop], x.shape[stop:])))


def strides_of(shape: Shape) -> Shape:
    """Of a contiguous tensor, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Shape, target: Shape) -> Shape:
    """The strides with which a contiguous tensor of `shape` is read as one of `target`."""
    own = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides_of(shape), strict=True))
    return (0,) * (len(target) - len(shape)) + own


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether a view's elements lie end to end, in row-major order."""
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, strides_of(shape), strict=True))


def _view(x: Tensor, axes: Sequence[tuple[int, int]], start: int = 0) -> Tensor:
    """The elements along these pairs of size and stride: in `x`'s own memory if they lie end to end, else copied."""
    shape, strides = tuple(size for size, _ in axes), tuple(stride if size > 1 else 0 for size, stride in axes)
    if not is_contiguous(shape, strides):
        return Select(x, shape, strides, start).run()
    return Tensor(shape, x.dtype, x._backend, x._memory, x._offset + (0 if 0 in shape else start))


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, for integers, slices, `...` and None."""
    parts = list(key) if isinstance(key, tuple) else [key]
    gaps = [at for at, part in enumerate(parts) if part is ...]
    named = sum(part is not None and part is not ... for part in parts)
    if named > x.ndim or len(gaps) > 1:
        raise InputIndexError(f"index: shape {x.shape} takes at most {x.ndim} indices and one '...', got {key!r}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (x.ndim - named)
    axes, start, remaining = [], 0, enumerate(zip(x.shape, strides_of(x.shape), strict=True))
    for part in parts:
        if part is None:
            axes.append((1, 0))
            continue
        axis, (size, stride) = next(remaining)
        chosen = _chosen(part, axis, size)
        if isinstance(chosen, range):
            axes.append((len(chosen), chosen.step * stride))
        start += (chosen.start if isinstance(chosen, range) else chosen) * stride
    return _view(x, axes, start)


def _chosen(part: Any, axis: int, size: int) -> int | range:
    # To NumPy and PyTorch a bool is a mask, and an array with an axis keeps that axis, even if it has one element.
    if not isinstance(part, bool) and not getattr(part, "ndim", 0):
        try:
            return range(size)[part if isinstance(part, slice) else operator.index(part)]
        except IndexError:
            raise InputIndexError(f"index: {part} is outside axis {axis}, whose size is {size}") from None
        except InputError:
            raise
        except ValueError:
            raise InputError("index: a slice's step cannot be zero") from None
        except TypeError:
            pass
    raise InputTypeError(
        f"index: use integers, slices of integers, '...' and None, not {type(part).__name__}; "
        "warpnet.ops.embedding takes the rows that a tensor names"
    )


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    """`x` repeated to a shape that it broadcasts to."""
    return _view(x, list(zip(shape, broadcast_strides(x.shape, shape), strict=True)))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in this order."""
    axes, strides = [axis_of("permute", axis, x.shape) for axis in order], strides_of(x.shape)
    if sorted(axes) != list(range(x.ndim)):
        raise InputError(f"permute: {tuple(order)} must name each axis of shape {x.shape} once")
    return _view(x, [(x.shape[axis], strides[axis]) for axis in axes])


def split(x: Tensor, size: int | Sequence[int], axis: int) -> tuple[Tensor, ...]:
    """Pieces of one size, of which the last may be smaller, or of each size in a list."""
    axis = axis_of("split", axis, x.shape)
    length, sizes = x.shape[axis], list(size) if isinstance(size, Sequence) else None
    if sizes is None and isinstance(size, numbers.Integral) and int(size) > 0:
        sizes = [min(int(size), length - start) for start in range(0, max(length, 1), int(size))]
    if not sizes or not all(isinstance(each, numbers.Integral) and each >= 0 for each in sizes) or sum(sizes) != length:
        raise InputError(f"split: size must be a positive integer, or sizes that add up to {length}; got {size!r}")
    pieces, start = [], 0
    for each in sizes:
        pieces.append(index(x, (*[slice(None)] * axis, slice(start, start + each))))
        start += each
    return tuple(pieces)


def reduce(x: Tensor, mode: str, axis: Axes, keepdims: bool) -> Tensor:
    """One `Reduce` for each run of neighbouring axes, with float32 between them."""
    if isinstance(axis, Sequence) and mode != "argmax":
        axes = [axis_of(mode, each, x.shape) for each in axis]
        if not axes or len(set(axes)) < len(axes):
            raise InputError(f"{mode}: the axes must be one or more, and differ; got {axis!r}")
    else:
        axes = list(range(x.ndim)) if axis is None else [axis_of(mode, axis, x.shape)]
    starts = sorted(each for each in axes if each - 1 not in axes) or [0]
    stops = sorted(each + 1 for each in axes if each + 1 not in axes) or [0]
    y = x
    for start, stop in zip(starts, stops, strict=True):
        dtype = x.dtype if start == starts[-1] or x.dtype == "int32" else "float32"
        shape = (*y.shape[:start], *[1] * (stop - start), *y.shape[stop:])
        y = Reduce(around(y, start, stop), mode, dtype).run().reshape(shape)
    return y if keepdims else y.reshape([size for each, size in enumerate(x.shape) if each not in axes])
