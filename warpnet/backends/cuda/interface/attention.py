"""The attention kernels, and the rotary kernel that feeds them."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from warpnet.backends.cuda.interface.common import OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, In, Int64, IntsIn, IntsOut, Out, Struct

DECODE_QUERIES = 8  # the most queries, each one head of one row, that a block of the decode kernel serves
DECODE_SLICE = 16  # the keys that one of its warps takes at a time
MOST_VALUES = 256  # of a head, that one warp of a flash attention kernel has the registers to sum


@dataclass(kw_only=True)
class PagingParams(Struct):
    """Where sequences live in a decoder's cache; see `BlockTable` in warpnet/core/paging.py."""

    lengths: IntsIn = None
    first_pages: IntsIn = None
    pages: IntsIn = None
    decodes: IntsIn = None  # how many leading sequences are the decode kernel's, which the other kernels skip
    page_rows: int = 0  # of keys and values, from one page to the next
    fp8: bool = False  # they are codes; see csrc/attention/fp8_cache.cuh


@dataclass(kw_only=True)
class ScoreParams(Struct):
    """`Scores` of warpnet/core/operands.py; csrc/attention/scores.cuh applies it."""

    scale: float
    causal: bool
    window: int  # 0: none
    bias: FloatsIn = None  # [heads, 2 * bias_reach + 1]
    bias_reach: int = 0
    cap: float = 0.0  # of the products before their scale; 0: none
    sinks: FloatsIn = None  # [heads]


@dataclass(kw_only=True)
class AttentionParams(Struct):
    """Flash attention over sequences of any length."""

    q: In
    k: In  # with pages, k and v are those of the first page
    v: In
    out: Out
    q_pitch: Int64
    kv_pitch: Int64
    sequences: SequenceParams
    paging: PagingParams = field(default_factory=PagingParams)
    key_length: int = 0  # without a table
    heads: int
    kv_heads: int
    head_size: int
    scores: ScoreParams
    backwards: bool = False  # attention_wgmma: start with the last sequence
    blocks: int = 0


@dataclass(kw_only=True)
class RotaryParams(Struct):
    """RoPE on a fused QKV projection. With a cache, keys and values go there and `out` has only queries."""

    qkv: In
    out: Out
    cache: Out = None  # one layer of the first page
    rows: int
    heads: int
    kv_heads: int
    head_size: int
    positions: IntsIn = None
    angles: FloatsIn = None  # [positions, rotated]
    rotated: int = 0
    gains: Annotated[tuple[In, ...], 2] = ()  # of the RMS norms of the queries' heads and the keys'
    eps: Annotated[tuple[float, ...], 3] = ()  # of those, and of the values' norm
    value_norm: bool = False  # which has no gain
    sequences: SequenceParams = field(default_factory=SequenceParams)
    paging: PagingParams = field(default_factory=PagingParams)


@dataclass(kw_only=True)
class DecodeParams(Struct):
    """Attention for a step's decodes. Every head is whole, aligned vectors, and so is each half of its rotated part."""

    step: RotaryParams  # but `out` is the attention's result
    scores: ScoreParams
    overlap: OverlapParams
    rows_each: int  # that a decode brings
    warps: int
    splits: int  # the most parts that a sequence's keys are cut into
    least_slices: int  # they are cut into one part for each this many slices
    unsplit_slices: int  # and not at all up to this many
    partials: FloatsOut = None  # with splits: [blocks of one split, splits, DECODE_QUERIES, the kernel's record]
    counters: IntsOut = None  # with splits: [blocks of one split], zero before and after


class AttentionTile(NamedTuple):
    """A compiled kernel, which takes `queries` queries against `keys` keys at a time, for heads of up to `size`."""

    family: str
    size: int
    queries: int
    keys: int
    blocks_per_sm: int
    paged: bool = False
    stages: int = 0  # of the wgmma kernel's rings
    general: bool = False  # it takes soft caps and sinks, which would slow the others by a few percent
    fp8: bool = False  # a wgmma kernel for an FP8 cache alone; a general portable kernel takes either kind

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        name = f"attention_{self.family}{self.size}_{self.queries}x{self.keys}"
        return name + ("_fp8" if self.fp8 else "_general" * self.general) + "_paged" * self.paged

    @property
    def template(self) -> tuple[object, ...]:
        """Its arguments in C++."""
        shared = self.size, self.queries, self.keys, self.blocks_per_sm, self.paged
        if self.family == "wgmma":
            return *shared, self.stages, self.general, self.fp8
        aligned, biased = self.family != "unaligned", self.family != "mma"
        return shared if self.family == "simt" else (*shared, aligned, biased, self.general)


class DecodeKernel(NamedTuple):
    """A compiled kernel for heads of up to `size` and sequences of up to `rows` rows; and its shared memory.

    Those for a single row leave out soft caps, sinks and the norm of values, to be as quick as they can.
    """

    size: int
    most_warps: int
    rows: int = 1
    stages: int = 2
    fp8: bool = False

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"decode_attention{'_fp8' * self.fp8}_{self.size}" + f"x{self.rows}" * (self.rows > 1)

    @property
    def row_bytes(self) -> int:
        """Of one key or value. The padding keeps ldmatrix free of bank conflicts."""
        return (1 if self.fp8 else 2) * self.size + 16

    @property
    def fixed_bytes(self) -> int:
        """The new keys and values, the queries, and a flag."""
        return 2 * self.rows * self.row_bytes + DECODE_QUERIES * (2 * self.size + 16) + 16

    @property
    def ring_bytes(self) -> int:
        """Each warp's stages, of a slice's keys and values."""
        return self.stages * 2 * DECODE_SLICE * self.row_bytes

    @property
    def record(self) -> int:
        """The floats in one query's partial result: its outputs, its highest score and its weights' sum, padded."""
        return self.size + 4

    @property
    def template(self) -> tuple[int, ...]:
        """Its arguments in C++."""
        return *self, self.row_bytes, self.fixed_bytes, self.ring_bytes, self.record


WGMMA_TILES = (
    AttentionTile("wgmma", 32, 64, 64, 3, stages=4),
    AttentionTile("wgmma", 32, 64, 128, 2, stages=3),
    AttentionTile("wgmma", 32, 192, 128, 1, stages=4),
    AttentionTile("wgmma", 64, 64, 64, 3, stages=3),
    AttentionTile("wgmma", 64, 64, 128, 2, stages=2),
    AttentionTile("wgmma", 64, 128, 128, 1, stages=4),
    AttentionTile("wgmma", 64, 192, 128, 1, stages=4),
    AttentionTile("wgmma", 64, 128, 208, 1, stages=3),
    AttentionTile("wgmma", 96, 128, 128, 1, stages=3),
    AttentionTile("wgmma", 128, 64, 64, 2, stages=2),
    AttentionTile("wgmma", 128, 128, 128, 1, stages=2),
    AttentionTile("wgmma", 64, 64, 64, 3, paged=True, stages=3),
    AttentionTile("wgmma", 64, 128, 128, 1, paged=True, stages=4),
    AttentionTile("wgmma", 96, 128, 128, 1, paged=True, stages=3),
    AttentionTile("wgmma", 128, 64, 64, 2, paged=True, stages=2),
    AttentionTile("wgmma", 128, 128, 128, 1, paged=True, stages=2),
)
GENERAL_TILES = (
    AttentionTile("wgmma", 256, 128, 64, 1, stages=2, general=True),
    AttentionTile("wgmma", 512, 64, 64, 1, stages=1, general=True),
    AttentionTile("wgmma", 64, 128, 128, 1, paged=True, stages=4, general=True),
    AttentionTile("wgmma", 128, 128, 128, 1, paged=True, stages=2, general=True),
    AttentionTile("wgmma", 256, 128, 64, 1, paged=True, stages=2, general=True),
    AttentionTile("wgmma", 512, 64, 64, 1, paged=True, stages=1, general=True),
    AttentionTile("wgmma", 64, 128, 128, 1, paged=True, stages=4, fp8=True, general=True),
    AttentionTile("wgmma", 128, 128, 128, 1, paged=True, stages=2, fp8=True, general=True),
    AttentionTile("wgmma", 256, 128, 64, 1, paged=True, stages=2, fp8=True, general=True),
    AttentionTile("wgmma", 512, 64, 64, 1, paged=True, stages=1, fp8=True, general=True),
)
# "biased" also takes a bias or a scale that is not positive, and "unaligned" also heads that do not start on 16 bytes.
MMA_TILES = (
    AttentionTile("mma", 32, 64, 64, 4),
    AttentionTile("mma", 64, 64, 64, 3),
    AttentionTile("mma", 64, 128, 64, 2),
    AttentionTile("mma", 96, 64, 64, 2),
    AttentionTile("mma", 128, 64, 64, 2),
    AttentionTile("mma", 128, 128, 64, 2),
    AttentionTile("mma", 256, 64, 32, 1, general=True),
    AttentionTile("mma", 512, 64, 16, 1, general=True),
    AttentionTile("biased", 64, 64, 64, 3),
    AttentionTile("unaligned", 32, 64, 64, 3),
    AttentionTile("unaligned", 128, 64, 32, 2, general=True),
    AttentionTile("mma", 64, 64, 64, 3, paged=True),
    AttentionTile("mma", 128, 64, 64, 2, paged=True),
    AttentionTile("mma", 128, 128, 64, 2, paged=True),
    AttentionTile("mma", 128, 64, 64, 2, paged=True, general=True),
    AttentionTile("mma", 256, 64, 32, 1, paged=True, general=True),
    AttentionTile("mma", 512, 64, 16, 1, paged=True, general=True),
    AttentionTile("unaligned", 128, 64, 32, 2, paged=True, general=True),
)
# The widest also take the 16-bit problems that suit no other kernel.
SIMT_TILES = (
    AttentionTile("simt", 128, 16, 32, 4, general=True),
    AttentionTile("simt", 512, 16, 32, 2, general=True),
    AttentionTile("simt", 128, 16, 32, 4, paged=True, general=True),
    AttentionTile("simt", 512, 16, 32, 2, paged=True, general=True),
)
DECODE_KERNELS = (
    DecodeKernel(64, 12),
    DecodeKernel(128, 8),
    DecodeKernel(64, 12, 8),
    DecodeKernel(128, 8, 8),
    DecodeKernel(256, 6, 8, stages=1),
    DecodeKernel(512, 6, 8, stages=1),
    DecodeKernel(64, 8, 8, fp8=True),
    DecodeKernel(128, 8, 8, fp8=True),
    DecodeKernel(256, 6, 8, stages=1, fp8=True),
    DecodeKernel(512, 8, 8, stages=1, fp8=True),
)
