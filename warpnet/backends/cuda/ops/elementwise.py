"""Lowers `Map` and `Patches`. Strides count elements."""

import math

from warpnet.backends.cuda.interface.common import Activation, Dtype
from warpnet.backends.cuda.interface.elementwise import MAX_RANK, Combine, MapParams, PatchParams
from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.views import map_elements
from warpnet.core.ops import Map, Patches
from warpnet.core.ops.elementwise import FUNCTIONS
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import UnsupportedError


@lowers(Map)
def _map(lowering: Lowering, op: Map, out: Tensor) -> None:
    if op.combine not in (None, "add", "multiply") or op.activation in FUNCTIONS:
        return map_elements(lowering, op, out)
    other = op.other if isinstance(op.other, Tensor) else op.x
    if op.x.dtype == out.dtype != "int32" and op.x.size == other.size == out.size:
        kernel, params = f"map.{out.dtype}", MapParams(a=op.x, out=out, count=out.size)
    else:
        strides = (broadcast_strides(tensor.shape, out.shape) for tensor in (op.x, other))
        kernel, params = "map_strided", _strided_params(out, op.x, *strides)
    params.combine = Combine[op.combine or "none"]
    params.activation = Activation[op.activation or "none"]
    if isinstance(op.other, Tensor):
        params.b = op.other
    elif op.other is not None:
        params.scalar = float(op.other)
    lowering.emit(Launch(kernel, params))


@lowers(Patches)
def _patches(lowering: Lowering, op: Patches, out: Tensor) -> None:
    images, height, width, channels = op.pixels.shape
    params = PatchParams(
        pixels=op.pixels,
        scale=op.scale,
        offset=op.offset,
        out=out,
        pixel_dtype=Dtype[op.pixels.dtype],
        images=images,
        height=height,
        width=width,
        channels=channels,
        size=op.size,
    )
    lowering.emit(Launch(f"patches.{out.dtype}", params))


def converted(lowering: Lowering, tensor: Tensor, dtype: str) -> Tensor:
    """`tensor` in `dtype`, after the launch that converts it if it has another."""
    return tensor if tensor.dtype == dtype else lowering.compute(Map(tensor, dtype=dtype))


def broadcast(lowering: Lowering, tensor: Tensor, shape: Shape) -> Tensor:
    """`tensor` in `shape`, after the launch that repeats it if it is smaller."""
    if tensor.size == math.prod(shape):
        return tensor
    out = scratch(tensor, shape)
    lowering.emit(gather_view(out, tensor, broadcast_strides(tensor.shape, shape)))
    return out


def gather_view(out: Tensor, source: Tensor, strides: Shape) -> Launch:
    """The launch that fills `out` from a view of `source` with these strides along its axes."""
    return Launch("map_strided", _strided_params(out, source, strides, strides))


def _strided_params(out: Tensor, a: Tensor, a_strides: Shape, b_strides: Shape) -> MapParams:
    shape, (a_strides, b_strides) = merge_axes(out.shape, (a_strides, b_strides))
    return MapParams(
        a=a,
        out=out,
        count=out.size,
        in_dtype=Dtype[a.dtype],
        out_dtype=Dtype[out.dtype],
        rank=len(shape),
        shape=shape,
        a_strides=a_strides,
        b_strides=b_strides,
    )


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
    if len(axes) > MAX_RANK:
        raise UnsupportedError(
            f"a view or broadcast of shape {shape} has more than {MAX_RANK} separate axes; copy it first"
        )
    sizes, a_strides, b_strides = (tuple(axis[field] for axis in axes) for field in range(3))
    return sizes, (a_strides, b_strides)
