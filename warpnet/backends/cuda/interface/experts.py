"""Mixtures of experts.

A *slot* is one row's choice of one expert. The slots are sorted by expert, which gives each its *place*, and each
expert's places are cut into *tiles*. A pass of one row is *lone*: it has no tiles, and a slot's place is its rank.
"""

from dataclasses import dataclass, field

from warpnet.backends.cuda.interface.common import Activation, OverlapParams
from warpnet.backends.cuda.interface.project import ProjectParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, In, IntsIn, IntsOut, Out, Struct
from warpnet.backends.cuda.interface.tiles import Lookahead, TileFormat
from warpnet.core.ops import experts

MAX_EXPERTS, MAX_ACTIVE_EXPERTS = experts.MAX_EXPERTS, experts.MAX_ACTIVE_EXPERTS
ROUTER_MAX_WIDTH = 4096
ROUTE_WARPS = 32
# The most places in a tile, for each kernel.
GATHERED_ROWS, GROUPED_ROWS, HOPPER_GROUPED_ROWS = 8, 64, 160
GATHERED_MAX_WARPS, GATHERED_MAX_STAGES = 16, 6
GROUPED_BANDS, GROUPED_STAGES = 8, 3
HOPPER_GROUPED_WEIGHT_ROWS, HOPPER_GROUPED_MAX_STAGES = 256, 6


@dataclass(kw_only=True)
class RouterParams(Struct):
    """The router's float32 logits for a few rows, as a projection with a norm. It also keeps the normalised rows."""

    projection: ProjectParams
    normed: Out

    @property
    def overlap(self) -> OverlapParams:
        """Where `plan_overlap` looks for it."""
        return self.projection.overlap


@dataclass(kw_only=True)
class ChoiceParams(Struct):
    """How a row chooses its experts; see `Router` in warpnet/core/ops/experts.py."""

    logits: FloatsIn = None  # [rows, experts + gates_shared]
    scales: FloatsIn = None
    experts: int = 0
    active: int = 0
    renormalize: bool = False
    gates_shared: bool = False


@dataclass(kw_only=True)
class RouteParams(Struct):
    """With `chooses`, writes `ids` and `shares`. With `sorts`, one block then writes the rest."""

    choice: ChoiceParams
    rows: int
    table: IntsIn = None  # of sequences, past which rows are padding
    lengths: IntsIn = None  # or of sequences with `rows_each` rows, which are padding if it is 0
    rows_each: int = 1
    chooses: bool
    sorts: bool
    ids: IntsOut  # [rows, active]; -1 for padding
    shares: FloatsOut  # [rows, active]
    places: IntsOut = None  # [rows, active]; -1 for padding
    sources: IntsOut = None  # the row of each place
    tiles: IntsOut = None  # [tile_count, 4]: the expert, the first place and the count. Spare ones, last, count 0
    tile_count: int = 0
    tile_rows: int = 0


@dataclass(kw_only=True)
class AddendParams(Struct):
    """What a row's result has besides its experts'. Each is `[rows, width]` or null."""

    residual: FloatsIn = None
    shared: FloatsIn = None


@dataclass(kw_only=True)
class ExpertParams(Struct):
    """Each place through its expert's part of `weight`: gated to 16 bits, or else to float32 sums.

    When lone, the ungated projection also adds the slots' results by their shares, and the addends. Except in the SIMT
    kernel, n is a multiple of 16 and k of 64, and x and weight start on 16 bytes.
    """

    x: In
    sources: IntsIn = None  # the row of x for each place; null for the place itself
    tiles: IntsIn = None  # null when lone
    tile_count: int = 0
    weight: In
    bias: In = None
    out: Out
    n: int
    k: int
    gated: bool = False
    activation: Activation = Activation.none
    limit: float = 0.0  # not 0 for gpt-oss's gate, in place of the activation
    alpha: float = 0.0
    choice: ChoiceParams
    addends: AddendParams = field(default_factory=AddendParams)
    format: TileFormat = field(default_factory=TileFormat)  # MXFP4 and FP8 have only its sizes and span
    band_bytes: int = 0

    overlap: OverlapParams = field(default_factory=lambda: OverlapParams(dry_run=False))
    blocks: int = 0  # on Hopper
    bands: int = 0  # of the weight, that a block of the gathered kernel reads
    split: int = 0  # the warps that share k for each of those
    stages: int = 0
    chunk: int = 0  # the tiles of 64 columns in a stage of the gathered kernel; whole spans, or an equal part of one
    weight_bytes: int = 0  # in a stage: of one tile, with its header
    x_bytes: int = 0  # in a stage, for one tile
    evict_first: bool = False
    ahead: Lookahead = field(default_factory=Lookahead)  # when lone: each expert's pieces of the second projection


@dataclass(kw_only=True)
class MixParams(Struct):
    """Each row's results by their shares, and the addends."""

    results: FloatsIn  # [places, width]
    places: IntsIn
    shares: FloatsIn
    choice: ChoiceParams
    addends: AddendParams
    out: FloatsOut
    rows: int
    width: int
    overlap: OverlapParams = field(default_factory=lambda: OverlapParams(dry_run=False))
