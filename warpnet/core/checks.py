"""Argument checks shared by the ops. Each error names the op, the argument and what arrived."""

import math
import numbers

from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.operands import (
    ACTIVATIONS,
    FORMATS,
    MAX_HEAD_SIZE,
    Heads,
    Matrix,
    Norm,
    Quantized,
    Rotation,
    packed_shape,
)
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import InputError, InputTypeError, UnsupportedError


def tensor(op: str, name: str, value: object, allowed: tuple[str, ...] = dtypes.FLOATS, min_ndim: int = 0) -> Tensor:
    """`value`, if it is a tensor of an allowed dtype with enough axes."""
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{op}: {name} must be a Tensor, got {type(value).__name__}; wrap it in warpnet.tensor")
    if value.dtype not in allowed:
        raise InputTypeError(
            f"{op}: {name} has dtype {value.dtype} but must be {' or '.join(allowed)}; convert it with .to(dtype=...)"
        )
    if value.ndim < min_ndim:
        raise InputError(f"{op}: {name} needs at least {min_ndim} axes, got shape {value.shape}")
    return value


def matrix(op: str, name: str, value: object) -> Matrix:
    """`value`, if it is a float tensor of two axes or more, or a quantised matrix with data of the right shape."""
    if not isinstance(value, Quantized):
        return tensor(op, name, value, min_ndim=2)
    if value.bits not in FORMATS.values() or value.dtype not in dtypes.FLOATS or not all(value.shape):
        raise InputError(f"{op}: {name} cannot be {value.dtype} {value.shape} in codes of {value.bits} bits")
    optional(op, f"the data of {name}", value.data, "uint8", packed_shape(value.shape, value.bits))
    return value


def optional(op: str, name: str, value: object, dtype: str, shape: Shape) -> None:
    """`value` must be absent, or have exactly this dtype and shape."""
    if value is not None and (found := tensor(op, name, value, (dtype,)).shape) != shape:
        raise InputError(f"{op}: {name} must have shape {shape}, got {found}")


def activation(op: str, name: str | None) -> None:
    """`name` must be absent or an activation's."""
    if name is not None and name not in ACTIVATIONS:
        raise InputError(f"{op}: unknown activation {name!r}; use one of {', '.join(ACTIVATIONS)}")


def finite(op: str, name: str, value: object, minimum: float = -math.inf) -> None:
    """`value` must be a finite number, at least `minimum`."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{op}: {name} must be a finite number, got {value!r}")
    if float(value) < minimum:
        raise InputError(f"{op}: {name} must be at least {minimum}, got {value!r}")


def norm(op: str, value: Norm, dtype: str, width: int) -> None:
    """`value` must suit rows of this dtype and width."""
    optional(op, "weight", value.weight, dtype, (width,))
    optional(op, "bias", value.bias, dtype, (width,))
    finite(op, "eps", value.eps, minimum=0)


def attention(op: str, heads: Heads, scale: float | None, window: int | None) -> None:
    """The settings must be ones that attention can have."""
    if heads.kv_count < 1 or heads.count < 1 or heads.count % heads.kv_count:
        raise InputError(f"{op}: {heads.count} query heads cannot share {heads.kv_count} key and value heads")
    if not 1 <= heads.size <= MAX_HEAD_SIZE:
        raise UnsupportedError(f"{op}: head size {heads.size} is outside the supported 1 to {MAX_HEAD_SIZE}")
    if scale is not None:
        finite(op, "scale", scale)
    if window is not None and not (isinstance(window, numbers.Integral) and window >= 1):
        raise InputError(f"{op}: window must be a positive integer or None, got {window!r}")


def rotation(op: str, value: Rotation, qkv: Tensor, head_size: int) -> None:
    """`value` must suit the rows of `qkv`."""
    optional(op, "positions", value.positions, "int32", qkv.shape[:1])
    shape = tensor(op, "table", value.table, ("float32",), min_ndim=2).shape
    if len(shape) != 2 or shape[1] % 2 or not 0 < shape[1] <= head_size:
        raise InputError(f"{op}: table must have an even width from 2 to the head size {head_size}, got shape {shape}")
    for head_norm in filter(None, (value.query_norm, value.key_norm)):
        if head_norm.kind != "rms" or head_norm.weight is None or head_norm.bias is not None:
            raise InputError(f"{op}: the norm of a head must be rms, with a weight and no bias")
        norm(op, head_norm, qkv.dtype, head_size)


def ids_in_range(op: str, ids: Array, count: int) -> None:
    """Every id must name one of `count` rows. Kernels cannot raise, so the host checks before a launch."""
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        index = int(((ids < 0) | (ids >= count)).argmax())
        raise InputError(f"{op}: id {ids.flat[index]} at position {index} is outside the table's 0 to {count - 1}")
