"""The kernels of csrc/tensors/. Strides count elements."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from warpnet.backends.cuda.interface.common import Activation, Dtype
from warpnet.backends.cuda.interface.structs import Double, FloatsIn, In, Int64, IntsIn, IntsOut, Out, Struct

MOST_AXES = 8
REDUCE_THREADS = 256
SCAN_STEPS = 8  # that a thread takes at a time

Operator = IntEnum("Operator", "none add multiply subtract divide power", start=0)
Function = IntEnum("Function", "none sigmoid exp log sqrt", start=0)
Reduction = IntEnum("Reduction", "sum max argmax", start=0)

_Axes = Annotated[tuple[Int64, ...], MOST_AXES]


@dataclass(kw_only=True)
class MapParams(Struct):
    """`out = function(activation(a <combine> b))`, where a null operand stands for the scalar.

    An operand is a view with these strides along the axes of `shape`, unless it is `flat`: laid out as `out` is.
    """

    a: In
    b: In = None
    out: Out
    count: Int64
    scalar: Double = 0.0
    combine: Operator = Operator.none
    activation: Activation = Activation.none
    function: Function = Function.none
    out_dtype: Dtype
    a_flat: bool = True
    b_flat: bool = True
    rank: int = 0
    shape: _Axes = ()
    a_strides: _Axes = ()
    b_strides: _Axes = ()


@dataclass(kw_only=True)
class PlaceParams(Struct):
    """Copies `count` elements, in rows of `width`, to rows that are `pitch` apart."""

    source: In
    out: Out
    count: Int64
    width: Int64
    pitch: Int64


@dataclass(kw_only=True)
class TransposeParams(Struct):
    """`out[column * out_pitch + row] = source[row * pitch + column]`, at each place along the axes of `shape`."""

    source: In
    out: Out
    rows: Int64
    columns: Int64
    pitch: Int64
    out_pitch: Int64
    in_sectors: bool  # every row of `out` starts on 16 bytes, and they lie a multiple of 32 apart
    rank: int
    shape: _Axes
    strides: _Axes
    out_strides: _Axes


@dataclass(kw_only=True)
class AlongParams(Struct):
    """Reduces or scans the middle axis of `x[outer, length, inner]`, which is cut into `parts` of `span` steps.

    A reduction writes `[outer, parts, inner]`. A block's threads lie `across` the inner axis and `along` the middle
    one, and any that are left take further outer rows. Both are powers of two.
    """

    x: In
    out: Out
    outer: Int64
    length: Int64
    inner: Int64
    span: int
    parts: int
    across: int
    along: int
    out_dtype: Dtype
    divisor: float = 1.0  # of a sum
    places: IntsOut = None  # argmax: where each maximum lies; `out` may then be null
    earlier_places: IntsIn = None  # argmax: the places of the elements of x, if those are the maxima of parts
    totals: In = None  # a scan: `[outer, parts, inner]` of 32 bits, each the sum of all up to that part's end


@dataclass(kw_only=True)
class RopeParams(Struct):
    """`Rope` of warpnet/core/ops/elementwise.py."""

    x: In
    positions: IntsIn
    frequencies: FloatsIn
    out: Out
    tokens: Int64
    heads: int
    pairs: int
