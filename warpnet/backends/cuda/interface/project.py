"""Projections of a few rows, by 16-bit and by quantised weights, and the kernels around them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import Activation, NormKind, OverlapParams
from warpnet.backends.cuda.interface.structs import FloatsIn, In, Out, Struct
from warpnet.backends.cuda.interface.tiles import Lookahead, TileFormat

PROJECT_MAX_ROWS = 16
PROJECT_MAX_STAGES = 16
PROJECT_STEP = 32  # the elements of k that a warp takes at a time from a 16-bit weight
NORM_WARPS = 8  # that compute in a block; a projection has one more, which feeds its ring
NORM_THREADS = 32 * NORM_WARPS
SUMS_OFFSET = 512  # in shared memory, after the ring's barriers and the norm's moments
SUM_PITCH = 8 * NORM_WARPS + 8  # floats for each row of x, with a 16-bit weight; the padding avoids bank conflicts
# With a quantised weight and no norm, the tiles of x that a warp has room for: with up to 8 rows, and with more.
X_SLOTS_FEW_ROWS, X_SLOTS_MANY_ROWS = 6, 3


@dataclass(kw_only=True)
class ProjectLayout(Struct):
    """A projection's shared memory: barriers, the norm's moments, sums, x and the ring. All fields are in bytes."""

    x: int = 0
    x_pitch: int = 0
    ring: int = 0
    weight_pitch: int = 0  # in a stage, from one row to the next; or from one band of a quantised weight
    stage_bytes: int = 0
    bytes: int = 0


@dataclass(kw_only=True)
class ProjectParams(Struct):
    """`Linear` on up to 16 rows. pre_norm writes only the normalised x, for any number of rows.

    Everything but bias, residual and out is aligned to 16 bytes. k is a multiple of 32, of 64 for a quantised weight,
    and of 4 for pre_norm. A gated quantised weight needs n to be a multiple of 16.
    """

    x: In
    weight: In = None
    bias: In = None
    residual: FloatsIn = None
    out: Out
    m: int
    n: int = 0
    k: int
    activation: Activation = Activation.none
    gated: bool = False
    fp32_out: bool = False
    norm: NormKind = NormKind.none
    eps: float = 0.0
    gain: In = None
    shift: In = None
    row_threads: int = 0  # that share the norm of a row: 32, 64, 128 or 256

    overlap: OverlapParams = field(default_factory=OverlapParams)
    blocks: int = 0
    tile_columns: int = 0  # of out: up to 32, or a multiple of 16 up to 64 if quantised; half as many if gated
    chunk: int = 0  # the elements of k in a stage: a multiple of 32, or of 512 if quantised
    stages: int = 0
    bulk: bool = False  # fetch with the bulk copies of sm_90
    evict_first: bool = False  # the weight's lines are the first to leave L2
    layout: ProjectLayout = field(default_factory=ProjectLayout)
    format: TileFormat = field(default_factory=TileFormat)  # of a weight of integer codes
    ahead: Lookahead = field(default_factory=Lookahead)


@dataclass(kw_only=True)
class QuantizeParams(Struct):
    """To or from a quantised matrix of `rows` and `columns`, whose data starts on 16 bytes."""

    source: In
    out: Out
    rows: int
    columns: int
    importance: FloatsIn = None


class ProjectKernel(NamedTuple):
    """A projection of up to `8 * halves` rows. With a fused norm, each thread holds `vectors` float4s of x."""

    vectors: int
    halves: int
    format: str = ""
    bits: int = 16

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        size = f"norm_{self.vectors}" if self.vectors else 8 * self.halves
        return f"project_{self.format}_{size}" if self.format else f"project_{size}"

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return (self.bits, self.halves) if self.format else (self.vectors, self.halves)


class PreNormKernel(NamedTuple):
    """The norm of a row of the residual stream, of which each thread holds `vectors` float4s."""

    vectors: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"pre_norm_{self.vectors}"

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return self


PRE_NORMS = tuple(PreNormKernel(vectors) for vectors in (1, 2, 4, 8))
PROJECTIONS = tuple(ProjectKernel(*shape) for shape in ((0, 1), (0, 2), (1, 1), (2, 1), (4, 1), (8, 1)))
BANDED_PROJECTIONS = (
    *(ProjectKernel(0, halves, f"int{bits}", bits) for bits in (4, 8) for halves in (1, 2)),
    ProjectKernel(0, 1, "integers", 0),
)
