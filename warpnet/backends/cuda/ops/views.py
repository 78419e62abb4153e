"""Lowers the ops that read or write strided views: `Map`, `Select` and `Concat`; and `Rope`."""

import math
from collections.abc import Sequence

from warpnet.backends.cuda.interface.common import Activation, Dtype
from warpnet.backends.cuda.interface.tensors import (
    MOST_AXES,
    Function,
    MapParams,
    Operator,
    PlaceParams,
    RopeParams,
    TransposeParams,
)
from warpnet.backends.cuda.launch import Launch, is_aligned, scratch, shifted
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.core import dtypes
from warpnet.core.axes import broadcast_strides, strides_of
from warpnet.core.ops import Concat, Map, Rope, Select
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import UnsupportedError

_LEAST_TURNED = 8  # a tile that is narrower either way leaves too many threads idle


@lowers(Map)
def _map(lowering: Lowering, op: Map, out: Tensor) -> None:
    x, other = op.x, op.other if isinstance(op.other, Tensor) else None
    if op.activation and x.dtype != out.dtype == "float32":  # a 16-bit kernel's functions are only as exact as it needs
        x, other = converted(lowering, x, out.dtype), None if other is None else converted(lowering, other, out.dtype)
    a, b = (other, x) if op.reflected else (x, other)
    strides = (broadcast_strides(out.shape if each is None else each.shape, out.shape) for each in (a, b))
    params = _map_params(out, a, b, *strides)
    params.combine = Operator[op.combine or "none"]
    if op.activation and op.activation in Function.__members__:
        params.function = Function[op.activation]
    else:
        params.activation = Activation[op.activation or "none"]
    if not isinstance(op.other, Tensor | None):
        params.scalar = float(op.other)
    lowering.emit(Launch(f"map.{x.dtype}", params))


@lowers(Select)
def _select(lowering: Lowering, op: Select, out: Tensor) -> None:
    lowering.emit(gather_view(out, shifted(op.x, op.start), op.strides))


@lowers(Concat)
def _concat(lowering: Lowering, op: Concat, out: Tensor) -> None:
    pitch, start = math.prod(out.shape[op.axis :]), 0
    for tensor in op.tensors:
        if width := math.prod(tensor.shape[op.axis :]):
            params = PlaceParams(source=tensor, out=shifted(out, start), count=tensor.size, width=width, pitch=pitch)
            lowering.emit(Launch(f"place.{out.dtype}", params))
            start += width


@lowers(Rope)
def _rope(lowering: Lowering, op: Rope, out: Tensor) -> None:
    tokens, heads, size = out.shape
    params = RopeParams(
        x=op.x, positions=op.positions, frequencies=op.frequencies, out=out, tokens=tokens, heads=heads, pairs=size // 2
    )
    lowering.emit(Launch(f"rope.{out.dtype}", params))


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


def filled(out: Tensor, value: float) -> Launch:
    """The launch that sets every element of `out`."""
    params = MapParams(a=None, out=out, count=out.size, scalar=value, out_dtype=Dtype[out.dtype])
    return Launch("map.float32", params)


def gather_view(out: Tensor, source: Tensor, strides: Shape) -> Launch:
    """The launch that fills `out` from a view of `source` with these strides along its axes."""
    axes = _merged(out.shape, strides, strides_of(out.shape))
    columns = next((axis for axis in axes[:-1] if axis[1] == 1), None)
    if columns is None or axes[-1][1] in (0, 1) or min(columns[0], axes[-1][0]) < _LEAST_TURNED:
        return Launch(f"map.{out.dtype}", _map_params(out, source, None, strides, strides_of(out.shape)))
    rows = axes.pop()
    axes.remove(columns)
    shape, outer_strides, out_strides = _columns(axes)
    per_sector = 32 // dtypes.NUMPY[out.dtype].itemsize
    params = TransposeParams(
        source=source,
        out=out,
        rows=rows[0],
        columns=columns[0],
        pitch=rows[1],
        out_pitch=columns[2],
        in_sectors=is_aligned(out) and not any(step % per_sector for step in (columns[2], *out_strides)),
        rank=len(shape),
        shape=shape,
        strides=outer_strides,
        out_strides=out_strides,
    )
    return Launch(f"transpose.{out.dtype}", params)


def _map_params(out: Tensor, a: Tensor | None, b: Tensor | None, a_strides: Shape, b_strides: Shape) -> MapParams:
    params = MapParams(a=a, b=b, out=out, count=out.size, out_dtype=Dtype[out.dtype])
    shape, a_strides, b_strides = _columns(_merged(out.shape, a_strides, b_strides))
    params.a_flat, params.b_flat = (strides == strides_of(shape) for strides in (a_strides, b_strides))
    if not (params.a_flat and params.b_flat):
        params.rank, params.shape, params.a_strides, params.b_strides = len(shape), shape, a_strides, b_strides
    return params


def _merged(shape: Shape, a_strides: Shape, b_strides: Shape) -> list[tuple[int, int, int]]:
    """The same walk over two views with as few axes as possible, since each costs a division."""
    axes: list[tuple[int, int, int]] = []
    for size, a, b in zip(shape, a_strides, b_strides, strict=True):
        if axes and axes[-1][1:] == (a * size, b * size):
            axes[-1] = (axes[-1][0] * size, a, b)
        elif size != 1:
            axes.append((size, a, b))
    if len(axes) > MOST_AXES:
        raise UnsupportedError(
            f"a view or broadcast of shape {shape} has more than {MOST_AXES} separate axes; copy it first"
        )
    return axes


def _columns(axes: Sequence[tuple[int, int, int]]) -> list[Shape]:
    return [tuple(axis[field] for axis in axes) for field in range(3)]
