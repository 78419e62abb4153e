"""Matrices of integer codes in bands and tiles, whoever quantised them, and the GEMMs that read them."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import Activation, Dtype, OverlapParams
from warpnet.backends.cuda.interface.structs import FloatsIn, In, IntsIn, Out, Struct
from warpnet.formats import banded, tiled

BAND_ROWS, TILE_COLUMNS, HEADER_BYTES = banded.BAND_ROWS, banded.TILE_COLUMNS, banded.HEADER_BYTES
WHOLE_BAND_SHIFT = 30  # the `span_shift` of a band with one header

TILED_MAX_STAGES = 16
TILED_RING_OFFSET = 1024  # in shared memory, after the barriers
STAGED_ROWS = 32  # of the result, that pass through shared memory at a time
STAGED_PITCH = 4 * 64 + 16  # bytes; the padding avoids bank conflicts
MMA_BANDS, MMA_ROWS, MMA_STAGES = 8, 128, 3  # of a block of the portable GEMM

Factors = IntEnum("Factors", "own scales zeros any_zeros steps offsets", start=0)


@dataclass(kw_only=True)
class TileFormat(Struct):
    """The layout of a band, as warpnet/formats/tiled.py describes it. Sizes are in bytes."""

    codec: int = 0  # its place in CODECS
    floats: Dtype = Dtype.float32
    span_shift: int = 0  # a header spans 1 << span_shift tiles
    header_bytes: int = 0
    half_stride: int = 0  # in a header, to the words of the second half of the tile, if it has its own
    tile_bytes: int = 0
    step_bytes: int = 0
    step_shift: int = 0  # in bits, to the step of the next 16 columns, if it is in the same word
    centre: float = 0.0


@dataclass(kw_only=True)
class Lookahead(Struct):
    """Pieces of a later kernel's weight, which this one fetches into L2 once its own weight is all on its way."""

    first: In = None
    pieces: int = 0
    pitch: int = 0
    bytes: int = 0


@dataclass(kw_only=True)
class TiledGemmParams(Struct):
    """`Linear` without a norm. x and the weight start on 16 bytes, k is a multiple of 8, and n of 16 if gated.

    The portable GEMM writes only float32 sums, `[split, m, n]`, which `finish_sums` takes as its x.
    """

    x: In
    weight: In = None
    bias: In = None
    residual: FloatsIn = None
    out: Out
    m: int
    n: int
    k: int
    activation: Activation = Activation.none
    gated: bool = False
    fp32_out: bool = False
    format: TileFormat = field(default_factory=TileFormat)

    overlap: OverlapParams = field(default_factory=OverlapParams)
    ahead: Lookahead = field(default_factory=Lookahead)
    tile_rows: int = 0  # of x, a multiple of 16
    groups: int = 0  # warpgroups, each of which takes four bands
    split: int = 1  # blocks that divide k
    workers: int = 0  # blocks, or clusters, that share the tiles; a cluster takes only one
    chunk: int = 0  # the tiles of each band in a stage of the weight: 1, 2, 4 or 8
    band_pitch: int = 0  # in that stage
    x_stages: int = 0
    weight_stages: int = 0
    staging: int = 0  # where the result passes through shared memory; over the rings if a block has only one tile
    shared_bytes: int = 0


@dataclass(kw_only=True)
class UnpackParams(Struct):
    """The values of a matrix whose data starts on 16 bytes: its `rows` rows, or as many that `ids` name."""

    source: In
    out: Out
    rows: int
    columns: int
    ids: IntsIn = None
    format: TileFormat = field(default_factory=TileFormat)


@dataclass(kw_only=True)
class ReorderParams(Struct):
    """`out[row, column] = source[row, order[column]]`."""

    source: In
    order: IntsIn
    out: Out
    rows: int
    columns: int
    overlap: OverlapParams = field(default_factory=OverlapParams)


class Codec(NamedTuple):
    """A width of code and a kind of header, for which the unpacking is compiled."""

    number: int
    bits: int
    factors: Factors

    @property
    def kernel(self) -> str:
        """Its name."""
        return f"{self.factors.name}_{self.bits}"

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return self


class TiledGemm(NamedTuple):
    """Hopper's GEMM for tiles of `rows - 48` to `rows` rows of x, with up to `groups` warpgroups."""

    rows: int
    groups: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"tiled_wgmma_{self.rows}"

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return self


_PAIRS = [(bits, Factors[factors]) for factors, widths in tiled.WIDTHS.items() for bits in widths]
CODECS = tuple(Codec(number, *pair) for number, pair in enumerate(_PAIRS))
TILED_GEMMS = (TiledGemm(64, 4), TiledGemm(128, 4), TiledGemm(192, 3), TiledGemm(256, 2))
