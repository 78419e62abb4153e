"""The kernels of csrc/decode/tokens.cu."""

from dataclasses import dataclass, field

from warpnet.backends.cuda.interface.attention import PagingParams
from warpnet.backends.cuda.interface.common import OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, IntsIn, IntsOut, Out, Struct

SAMPLE_GROUP = 128  # logits that share a peak


@dataclass(kw_only=True)
class TokenParams(Struct):
    """`Recall` and `Sample` of warpnet/core/ops/sample.py."""

    ids: IntsIn = None
    logits: FloatsIn = None
    out: IntsOut = None
    tokens: IntsOut = None
    latest: IntsOut = None
    rows: int
    vocab: int = 0
    penalised: FloatsOut = None  # [rows, vocab], from sample_scan to sample_pick
    peaks: Out = None  # likewise: 8 bytes for each group of each row
    sequences: SequenceParams
    paging: PagingParams
    overlap: OverlapParams = field(default_factory=OverlapParams)
