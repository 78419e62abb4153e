"""For each kind of op: the kernels that can run it, the choice among them, and its lowering to launches."""

from warpnet.backends.cuda.ops import (
    attention,
    convolution,
    delta,
    elementwise,
    experts,
    reduce,
    rows,
    speech,
    tokens,
    views,
)
from warpnet.backends.cuda.ops.linear import lower

__all__ = [
    "attention",
    "convolution",
    "delta",
    "elementwise",
    "experts",
    "lower",
    "reduce",
    "rows",
    "speech",
    "tokens",
    "views",
]
