"""The kernels for FP8 weights, whose layout warpnet/formats/fp8.py gives.

Activations in FP8 are codes `[padded_rows, k rounded up to a slice]`, zero past k, and float32 scales
`[slices, padded_rows]`: one for each slice of each row. Rows past the last hold arbitrary bits.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import Activation, NormKind, OverlapParams
from warpnet.backends.cuda.interface.gemm import Result
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, In, Out, Struct
from warpnet.formats import fp8

FP8_SLICE, FP8_BAND_ROWS, FP8_TILE_BYTES = fp8.TILE_COLUMNS, fp8.BAND_ROWS, fp8.TILE_BYTES
FP8_PART_ROWS = 128  # of the weight, in one wgmma
FP8_MAX_STAGES = 12
FP8_MAX_CLUSTER = 8
FP8_BARRIER_BYTES, FP8_BRIEFING_BYTES = 512, 2176
FP8_WARP_OUTPUT_BYTES = 4096  # in a block of two warpgroups, unless the result is float32
FP8_PROJECT_ROWS = 8
FP8_ROW_THREADS = 256
FP8_X_SLOT_ROWS = 12  # without a norm, each warp fetches four tiles of x ahead if they hold at most this many rows
FP8_X_SLOT_PITCH = 2 * FP8_SLICE + 16  # bytes; the padding avoids bank conflicts


@dataclass(kw_only=True)
class Fp8GemmLayout(Struct):
    """Shared memory, in bytes. The ring comes first, and a stage has x, then the weight."""

    x_rows: int = 0  # in a stage
    stage_bytes: int = 0
    outputs: int = 0
    briefing: int = 0  # the scales and biases of a tile's columns
    barriers: int = 0
    bytes: int = 0


@dataclass(kw_only=True)
class Fp8GemmParams(Struct):
    """`out[m, n] = activation(x[m, k] weight[n, k]^T + bias) + residual`, for x in FP8.

    Everything starts on 16 bytes. n is a multiple of 8, and of 16 if gated.
    """

    x: In
    x_scales: FloatsIn
    weight: In
    bias: In = None
    residual: In = None
    out: Out
    out_scales: FloatsOut = None  # if given, out is activations in FP8
    m: int
    n: int
    k: int
    padded_rows: int
    band_bytes: int
    block_scaled: bool  # the weight has a scale for each part of each slice, rather than for each row
    activation: Activation = Activation.none

    overlap: OverlapParams = field(default_factory=OverlapParams)
    blocks: int = 0
    pair: int = 1  # 2: neighbouring blocks take tiles one above the other, and share the fetching of the weight
    split: int = 1  # blocks that divide k between them. If several, each block takes one tile
    band: int = 1  # rows of clusters that run together, to share L2
    backwards: bool = False
    stages: int = 0
    evict_first: bool = False
    layout: Fp8GemmLayout = field(default_factory=Fp8GemmLayout)


@dataclass(kw_only=True)
class Fp8RowParams(Struct):
    """Turns the rows of x, after any norm and rounded to the kernel's dtype, into activations in FP8.

    Everything starts on 16 bytes, and k is a multiple of 8.
    """

    x: In
    fp32_x: bool = False
    codes: Out
    scales: FloatsOut
    out: Out = None  # also takes the rows before they are narrowed
    m: int
    k: int
    padded_rows: int
    norm: NormKind = NormKind.none
    eps: float = 0.0
    gain: In = None
    shift: In = None
    row_threads: int  # a power of two from 32. Without a norm, further blocks take what they cannot hold of a row
    backwards: bool = False
    overlap: OverlapParams = field(default_factory=OverlapParams)


@dataclass(kw_only=True)
class Fp8MatrixParams(Struct):
    """Writes the values of a matrix."""

    source: In
    out: Out
    rows: int
    columns: int
    group: int  # the columns that share a scale
    band_bytes: int


class Fp8Gemm(NamedTuple):
    """A tile of 64 rows of x for each of `groups` warpgroups, and `parts` parts of the weight."""

    groups: int
    parts: int
    result: Result

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"fp8_gemm{self.result.suffix}_{64 * self.groups}x{FP8_PART_ROWS * self.parts}"

    @property
    def template(self) -> tuple[object, ...]:
        """Its arguments in C++."""
        return self


class Fp8RowKernel(NamedTuple):
    """A kernel in which each thread holds `vectors` vectors of a row."""

    family: str
    vectors: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"fp8_{self.family}_{self.vectors}"

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return (self.vectors,)


FP8_GEMMS = (
    *(Fp8Gemm(*tile, result) for result in (Result.plain, Result.fp32) for tile in ((1, 1), (2, 1), (2, 2))),
    *(Fp8Gemm(groups, 2, Result.gated) for groups in (1, 2)),
)
FP8_ROWS = tuple(Fp8RowKernel("rows", vectors) for vectors in (2, 4))  # of eight values
FP8_PROJECTIONS = tuple(Fp8RowKernel("project", vectors) for vectors in (0, 4, 8))  # of four values, for a norm
