"""For each kind of op: the kernels that can run it, the choice among them, and its lowering to launches."""

from warpnet.backends.cuda.ops import (
    attention,
    convolution,
    delta,
    elementwise,
    experts,
    post_norm,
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
    "post_norm",
    "reduce",
    "rows",
    "speech",
    "tokens",
    "views",
]
