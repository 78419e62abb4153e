"""The kernels of csrc/elementwise/."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from warpnet.backends.cuda.interface.common import Activation, Dtype
from warpnet.backends.cuda.interface.structs import Double, FloatsIn, In, Int64, Out, Struct

MAX_RANK = 8

Combine = IntEnum("Combine", "none add multiply", start=0)


@dataclass(kw_only=True)
class MapParams(Struct):
    """`out = activation(a <combine> b)`, where a null `b` stands for the scalar. Only map_strided reads the rest."""

    a: In
    b: In = None
    out: Out
    count: Int64
    scalar: Double = 0.0
    combine: Combine = Combine.none
    activation: Activation = Activation.none
    in_dtype: Dtype = Dtype.float32
    out_dtype: Dtype = Dtype.float32
    rank: int = 0
    shape: Annotated[tuple[Int64, ...], MAX_RANK] = ()
    a_strides: Annotated[tuple[Int64, ...], MAX_RANK] = ()
    b_strides: Annotated[tuple[Int64, ...], MAX_RANK] = ()


@dataclass(kw_only=True)
class CopyParams(Struct):
    """copy moves `count` units of 16 bytes, clear zeroes `count` int32s, and stamp writes the device's clock."""

    source: In = None
    out: Out
    count: Int64 = 0


@dataclass(kw_only=True)
class RepackParams(Struct):
    """Copies `batch` matrices into `out[batch, rows, pitch]`, with zeros past `columns`."""

    source: In
    out: Out
    batch: int
    rows: int
    columns: int
    pitch: int
    transposed: bool  # the source is [batch, columns, rows]


@dataclass(kw_only=True)
class PatchParams(Struct):
    """`Patches` of warpnet/core/ops/elementwise.py."""

    pixels: In
    scale: FloatsIn
    offset: FloatsIn
    out: Out
    pixel_dtype: Dtype
    images: int
    height: int
    width: int
    channels: int
    size: int
