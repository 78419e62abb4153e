"""The kernels of csrc/delta/."""

from dataclasses import dataclass

from warpnet.backends.cuda.interface.common import OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, In, Int64, IntsIn, Out, Struct
from warpnet.core import recurrence

DELTA_SIZE, MAX_TAPS = recurrence.MAX_DELTA_SIZE, recurrence.MAX_TAPS
OWN_SLOT, SOURCE_SLOT, FIRST_SNAPSHOT = recurrence.OWN_SLOT, recurrence.SOURCE_SLOT, recurrence.FIRST_SNAPSHOT
SNAPSHOTS, SLOT_COLUMNS = recurrence.SNAPSHOTS, recurrence.SLOT_COLUMNS
DELTA_STEP_ROWS = 8  # the step kernel takes this many at a time, and the chunk kernels leave it sequences this short
DELTA_MOST_SHARES = 8  # the value heads for each key head that the chunk kernels take
DELTA_STAGE_BYTES = 3 * 64 * 256 + 64 * 8  # what the scan reads of one chunk


@dataclass(kw_only=True)
class DeltaParams(Struct):
    """`GatedDelta` of warpnet/core/ops/delta.py. Its state is described in warpnet/core/recurrence.py."""

    x: In
    gates: In  # the columns of b and a
    filters: FloatsIn
    log_rates: FloatsIn
    step_bias: FloatsIn
    gain: FloatsIn
    out: Out
    sequences: SequenceParams
    rows: int
    x_pitch: int
    gate_pitch: int
    heads: int
    key_heads: int
    size: int
    key_size: int
    taps: int
    tiled: bool
    eps: float
    l2_eps: float
    records: FloatsOut = None  # the layer's, in slot 0; null without state
    lengths: IntsIn = None
    slots: IntsIn = None
    slot_floats: Int64 = 0
    record_floats: int = 0
    most_drafts: int = 0
    drafts: int = 0


@dataclass(kw_only=True)
class DeltaStepParams(Struct):
    """delta_step goes token by token through each sequence of up to `most_rows` rows."""

    delta: DeltaParams
    overlap: OverlapParams
    most_rows: int
    wave: int  # a block prefetches for the one this much later


@dataclass(kw_only=True)
class DeltaChunkParams(Struct):
    """delta_prepare, delta_scan and delta_norm take the longer sequences; see csrc/delta/chunks.cu."""

    delta: DeltaParams
    queries_and_keys: Out  # [rows, 2, key_heads, DELTA_SIZE]
    mixing: Out  # [rows, heads, 2, 64]
    decays: FloatsOut  # [heads, rows, 2]
    blocks: int = 0  # this and the next two are the scan's
    warps: int = 0  # those that compute, each for 16 of a head's values
    stages: int = 0  # 2 or 4


@dataclass(kw_only=True)
class GateParams(Struct):
    """`ApplyGates` of warpnet/core/ops/gates.py, or `DropGates` if `mixed` is null."""

    projected: In
    mixed: In = None
    out: Out
    overlap: OverlapParams
    rows: int
    count: int
    kv_count: int
    size: int
