"""The kernels of csrc/tokens: the ops of warpnet/core/ops/sample.py and speculate.py, which define them."""

from dataclasses import dataclass, field

from warpnet.backends.cuda.interface.attention import PagingParams
from warpnet.backends.cuda.interface.common import OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, In, IntsIn, IntsOut, Out, Struct
from warpnet.core import sampling
from warpnet.core.ops import speculate

SAMPLE_GROUP = 128  # the sampler notes the maximum (peak) of each group of this many logits
DRAW, SKIP, MOST_TOP_LOGPROBS = sampling.DRAW, sampling.SKIP, sampling.MOST_TOP_LOGPROBS
PARAMETER_COLUMNS, BIAS_COLUMNS = sampling.PARAMETER_COLUMNS, sampling.BIAS_COLUMNS
SHORTEST_NGRAM, LONGEST_NGRAM = speculate.SHORTEST_NGRAM, speculate.LONGEST_NGRAM


@dataclass(kw_only=True)
class FeedParams(Struct):
    """`Feed`, which has a thread for each of `rows`; and `NgramDraft`, which guesses `rows` tokens for each decode."""

    ids: IntsIn = None
    out: IntsOut = None
    tokens: IntsOut
    rows: int
    sequences: SequenceParams
    paging: PagingParams


@dataclass(kw_only=True)
class LogitParams(Struct):
    """Rows of logits, and the sequences that they belong to."""

    logits: FloatsIn
    rows: int
    vocab: int
    parameters: In  # [sequences, PARAMETER_COLUMNS]
    output_rows: IntsIn = None
    targets: IntsIn = None
    sequences: SequenceParams
    paging: PagingParams


@dataclass(kw_only=True)
class SampleParams(Struct):
    """Both kernels of `Sample`."""

    source: LogitParams
    tokens: IntsOut
    out: IntsOut = None
    bias_starts: IntsIn = None
    biases: In = None  # [entries, BIAS_COLUMNS]
    masks: IntsIn = None
    adjusted: FloatsOut  # [rows, vocab], from sample_scan to sample_pick
    peaks: Out  # likewise: 8 bytes for each group of each row
    overlap: OverlapParams = field(default_factory=OverlapParams)


@dataclass(kw_only=True)
class LogProbParams(Struct):
    """`LogProbs`."""

    source: LogitParams
    tokens: IntsIn
    chosen: FloatsOut
    top_ids: IntsOut
    top_values: FloatsOut


@dataclass(kw_only=True)
class RewindParams(Struct):
    """`Rewind`, for `count` sequences that have `rows` rows before `queries` multiplies them."""

    lengths: IntsIn
    positions: IntsIn
    previous: IntsIn
    rejected: IntsIn
    new_lengths: IntsOut
    new_positions: IntsOut
    count: int
    rows: int
    drafts: int
    queries: int
    last_position: int


@dataclass(kw_only=True)
class AcceptParams(Struct):
    """`Accept`."""

    ids: IntsIn
    sampled: IntsIn
    rejected: IntsOut
    out: IntsOut
    count: int
    queries: int
