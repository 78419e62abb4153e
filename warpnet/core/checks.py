"""Argument checks shared by the ops. Each error names the op, the argument and what arrived."""

import math
import numbers

import numpy as np

from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.operands import ACTIVATIONS, Matrix, Norm, Quantized
from warpnet.core.paging import BlockTable
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import InputError, InputTypeError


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


def matrix(op: str, name: str, value: object, dtype: str | None = None, min_ndim: int = 0) -> Matrix:
    """`value`, if it is a float tensor or a quantised matrix with data of the right shape; in `dtype`, if given."""
    allowed = (dtype,) if dtype else dtypes.FLOATS
    if not isinstance(value, Quantized):
        return tensor(op, name, value, allowed, min_ndim)
    if value.dtype not in allowed or not all(value.shape):
        raise InputError(f"{op}: {name} cannot be {value.dtype} {value.shape} in {value.format.name}")
    optional(op, f"the data of {name}", value.data, "uint8", value.format.data_shape(value.shape))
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


def broadcast(op: str, a: Shape, b: Shape) -> Shape:
    """The shape that two broadcast to."""
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        raise InputError(f"{op}: shapes {a} and {b} do not broadcast together") from None


def block_table(op: str, table: BlockTable, rows: int) -> None:
    """`table` must suit a step of this many rows."""
    count = table.sequences.count
    optional(op, "the sequences' lengths", table.lengths, "int32", (count,))
    optional(op, "the sequences' first pages", table.first_pages, "int32", (count,))
    optional(op, "the count of decodes", table.decodes, "int32", (1,))
    tensor(op, "the sequences' pages", table.pages, ("int32",))
    if table.sequences.table is None and rows % count:
        raise InputError(f"{op}: a step of {count} decodes needs equally many rows for each, got {rows}")


def ids_in_range(op: str, ids: Array, count: int) -> None:
    """Every id must name one of `count` rows. Kernels cannot raise, so the host checks before a launch."""
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        index = int(((ids < 0) | (ids >= count)).argmax())
        raise InputError(f"{op}: id {ids.flat[index]} at position {index} is outside the table's 0 to {count - 1}")
