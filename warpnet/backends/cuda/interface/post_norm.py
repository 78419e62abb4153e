"""The kernel of csrc/decode/post_norm.cu."""

from dataclasses import dataclass, field

from warpnet.backends.cuda.interface.common import OverlapParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, Int64, Struct

POST_NORM_THREADS, POST_NORM_VECTORS = 512, 4  # the most that share a row, and the vectors of four that each holds


@dataclass(kw_only=True)
class PostNormParams(Struct):
    """`PostNorm`, on rows of whole, aligned vectors."""

    x: FloatsIn
    gain: FloatsIn
    residual: FloatsIn
    out: FloatsOut
    rows: Int64
    width: int
    eps: float
    scale: float
    overlap: OverlapParams = field(default_factory=OverlapParams)
