"""The kernels of csrc/elementwise/."""

from dataclasses import dataclass
from enum import IntEnum

from warpnet.backends.cuda.interface.common import Dtype
from warpnet.backends.cuda.interface.structs import FloatsIn, In, Int64, Out, Struct

Combine = IntEnum("Combine", "none add multiply", start=0)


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
