"""The kernels of csrc/convolution/, and csrc/hopper/convolution.cu."""

from dataclasses import dataclass
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import Activation
from warpnet.backends.cuda.interface.structs import FloatsIn, In, Int64, Out, Struct

CONV_MOST_SPLITS = 8


@dataclass(kw_only=True)
class AxisParams(Struct):
    """How a window moves along one axis of an image. Its first place starts `before` pixels outside."""

    size: int
    pitch: Int64  # in elements, from one pixel to the next
    places: int
    window: int
    stride: int = 1
    dilation: int = 1
    before: int = 0


@dataclass(kw_only=True)
class ConvParams(Struct):
    """`Convolve` of warpnet/core/ops/convolve.py, as a GEMM with a row for each place of the window.

    `channels` and `outputs` are those of one group. The tensor-core kernels read whole, aligned vectors of `x` and
    `weight`, and the Hopper kernels need those of every tensor.
    """

    x: In
    weight: In
    bias: In
    residual: In
    out: Out
    images: int
    down: AxisParams
    across: AxisParams
    channels: int
    outputs: int
    groups: int
    activation: Activation

    # The Hopper kernels' schedule.
    blocks: int = 0
    splits: int = 1  # the blocks of a cluster, which divide the slices of one tile; a power of two
    backwards: bool = False  # start with the last rows
    weight_is_constant: bool = False  # so it may be fetched while the previous kernel still runs


@dataclass(kw_only=True)
class WindowParams(Struct):
    """`PoolWindows` of warpnet/core/ops/convolve.py."""

    x: In
    out: Out
    images: int
    down: AxisParams
    across: AxisParams
    channels: int
    mean: bool


@dataclass(kw_only=True)
class StackParams(Struct):
    """Pads 16-bit images with zeros, and stacks every `lines` lines into one, whose pixels have `depth` channels."""

    x: In
    out: Out
    images: int
    height: int
    width: int
    channels: int
    top: int
    left: int
    lines: int
    out_height: int
    out_width: int
    depth: int  # a multiple of 8


@dataclass(kw_only=True)
class PixelParams(Struct):
    """`Pixels` of warpnet/core/ops/convolve.py."""

    pixels: In
    scale: FloatsIn
    offset: FloatsIn
    out: Out
    count: Int64
    channels: int
    are_bytes: bool  # or else float32


class ConvTile(NamedTuple):
    """A Hopper kernel's tile of `m` places by `n` outputs.

    Its consumer warpgroups share the tile, or with `pingpong` have one each and alternate.
    """

    m: int
    n: int
    warpgroups: int
    pingpong: bool
    splits: bool = False
    """Whether a cluster may divide its slices."""

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"conv_{'pingpong' if self.pingpong else 'cooperative'}_{self.m}x{self.n}"

    @property
    def template(self) -> tuple[object, ...]:
        """Its arguments in C++."""
        return self


CONV_TILES = (
    ConvTile(192, 128, 3, False),
    ConvTile(64, 256, 2, True),
    ConvTile(128, 128, 2, True),
    ConvTile(128, 64, 2, True),
    ConvTile(64, 64, 1, False),
    ConvTile(64, 32, 1, False, splits=True),
)
