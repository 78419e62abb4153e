"""The GEMM kernels of csrc/gemm/ and csrc/hopper/."""

from dataclasses import dataclass, field
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import Activation, NormKind
from warpnet.backends.cuda.interface.structs import In, Out, Struct

GEMM_SLICE = 64  # the elements of k in one stage of a Hopper kernel's ring
GEMM_BARRIER_BYTES = 1024  # of shared memory
GEMV_MAX_ROWS = 8
SPLIT_MAX_STAGES = 24
SWAPPED_MAX_STAGES = 16
SWAPPED_MAX_CLUSTER_SIZE = 8
SWAPPED_MAX_CLUSTERS = 400  # in the grid
SWAPPED_MAX_STEPS = 256  # clusters along either side of the result
SWAPPED_CHUNK_ROWS = 32  # a panel of results has a multiple of this many rows


class Result(IntEnum):
    """What a Hopper kernel's epilogue writes."""

    plain = 0
    gated = 1
    fp32 = 2

    @property
    def suffix(self) -> str:
        """Its part of a kernel's name."""
        return "" if self is Result.plain else f"_{self.name}"


@dataclass(kw_only=True)
class GemmLayout(Struct):
    """The shared memory of a split or a swapped kernel. Offsets and sizes are in bytes."""

    ring: int = 0
    stage_bytes: int = 0
    x_rows: int = 0  # in a stage
    results: int = 0  # split: the inboxes for other blocks' sums; swapped: the panels of results
    panel_bytes: int = 0
    bytes: int = 0


@dataclass(kw_only=True)
class GemmParams(Struct):
    """`out[m, n] = activation(x[m, k] weight[n, k]^T + bias) + residual`.

    The 16-bit kernels need x and weight aligned to 16 bytes and k a multiple of 8. `out` overlaps no input, since tiles
    may overlap and so compute an element twice.
    """

    x: In
    weight: In
    bias: In = None
    residual: In = None
    out: Out
    m: int
    n: int
    k: int
    activation: Activation = Activation.none
    gated: bool = False  # weight and bias have 2n rows, and activation(gate) * up takes the activation's place
    fp32_out: bool = False  # out and residual are float32, and there is no activation, gate or folded norm
    weight_is_constant: bool = False  # so it may be fetched while the previous kernel still runs
    batch: int = 1  # independent products, laid end to end (gemm_wmma, gemm_simt)

    # The Hopper kernels' schedule.
    blocks: int = 0
    cluster: int = 0
    cluster_across: int = 0  # a cluster's tiles that lie side by side and share x; not for gemm_split
    band: int = 0  # rows (persistent) or columns (swapped) of clusters that run together, to share L2
    backwards: bool = False  # persistent: start with the last rows
    tile_rows: int = 0  # split, swapped
    stages: int = 0  # split, swapped
    tile_columns: int = 0  # swapped: rows of the weight
    rows_aligned: bool = False  # every row of out and residual starts on 16 bytes
    vector_pitch: int = 0  # from a gate's bias or shift to the up projection's; vectors are whole, aligned pairs

    # Norms folded into the Hopper kernels; csrc/hopper/folded_norm.cuh has the algebra.
    stats_in: In = None
    shift: In = None
    stats_in_parts: int = 0
    stats_scale_residual: bool = False  # the statistics describe the residual, not x
    norm: NormKind = NormKind.none
    eps: float = 0.0
    stats_out: Out = None
    gain: In = None

    layout: GemmLayout = field(default_factory=GemmLayout)


class PersistentGemm(NamedTuple):
    """A tile of `m` rows of x and `n` of the weight.

    Its epilogue takes `pass_width` columns at a time, each pass through a buffer of its own if `buffered`.
    """

    m: int
    n: int
    pingpong: bool
    pass_width: int
    buffered: bool
    result: Result = Result.plain

    @property
    def family(self) -> str:
        """Its name without the tile."""
        return ("gemm_pingpong" if self.pingpong else "gemm_cooperative") + self.result.suffix

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"{self.family}_{self.m}x{self.n}"

    @property
    def template(self) -> tuple[object, ...]:
        """Its arguments in C++."""
        return self


class FlexibleGemm(NamedTuple):
    """A split or a swapped kernel, whose tile has up to `most_m` rows of x.

    A split tile has `n` rows of the weight, and a swapped one any multiple of 64 up to `n`, or of 128 if `n` is 256.
    """

    algorithm: str
    n: int
    most_m: int
    result: Result

    @property
    def family(self) -> str:
        """Its name without the tile."""
        return f"gemm_{self.algorithm}{self.result.suffix}"

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"{self.family}_{self.n}"

    @property
    def template(self) -> tuple[object, ...]:
        """Its arguments in C++."""
        return self[1:]


class PortableGemm(NamedTuple):
    """A kernel for any card."""

    kernel: str
    template: tuple[int, ...]


_COOPERATIVE, _PINGPONG = False, True
PERSISTENT_GEMMS = (
    PersistentGemm(128, 256, _COOPERATIVE, 128, False),
    PersistentGemm(128, 224, _COOPERATIVE, 224, True),
    PersistentGemm(128, 192, _COOPERATIVE, 64, True),
    PersistentGemm(128, 160, _COOPERATIVE, 160, True),
    PersistentGemm(128, 128, _COOPERATIVE, 64, True),
    PersistentGemm(128, 96, _COOPERATIVE, 96, True),
    PersistentGemm(128, 64, _COOPERATIVE, 64, True),
    PersistentGemm(192, 192, _COOPERATIVE, 64, False),
    PersistentGemm(192, 128, _COOPERATIVE, 64, True),
    PersistentGemm(128, 192, _PINGPONG, 64, False),
    PersistentGemm(128, 160, _PINGPONG, 160, False),
    PersistentGemm(128, 144, _PINGPONG, 144, False),
    PersistentGemm(128, 128, _PINGPONG, 128, True),
    PersistentGemm(128, 112, _PINGPONG, 112, True),
    PersistentGemm(128, 96, _PINGPONG, 96, True),
    PersistentGemm(64, 256, _PINGPONG, 64, False),
    PersistentGemm(64, 192, _PINGPONG, 64, True),
    PersistentGemm(64, 128, _PINGPONG, 64, True),
    PersistentGemm(128, 256, _COOPERATIVE, 128, False, Result.gated),
    PersistentGemm(128, 192, _PINGPONG, 96, False, Result.gated),
    PersistentGemm(128, 128, _PINGPONG, 64, True, Result.gated),
    *(PersistentGemm(128, n, _COOPERATIVE, n, True, Result.fp32) for n in (256, 192, 128)),
)

# Registers limit the rows of x in both kinds.
_SPLIT_WIDTHS = {Result.plain: (16, 32, 48, 64, 96, 128), Result.gated: (32, 64, 128), Result.fp32: (16, 32, 64, 128)}
SPLIT_GEMMS = tuple(
    FlexibleGemm("split", n, 128 if n > 96 else 192, result) for result, widths in _SPLIT_WIDTHS.items() for n in widths
)
SWAPPED_GEMMS = tuple(
    FlexibleGemm("swapped", n, 256 if n == 128 else 192, result)
    for result, n in product(Result, (128, 192, 256))
    if result is not Result.gated or n == 256
)

# A tile's side, the depth of a slice of k, and the ring's stages.
WMMA_GEMMS = tuple(PortableGemm(f"gemm_wmma_{tile[0]}x{tile[0]}", tile) for tile in ((128, 64, 2), (64, 64, 4)))
GEMVS = tuple(PortableGemm(f"gemv_{warps}", (warps,)) for warps in (4, 8))
