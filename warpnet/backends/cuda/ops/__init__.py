"""For each kind of op: the kernels that can run it, the choice among them, and its lowering to launches."""

from warpnet.backends.cuda.ops import attention, delta, elementwise, experts, rows, speech, tokens
from warpnet.backends.cuda.ops.linear import lower

__all__ = ["attention", "delta", "elementwise", "experts", "lower", "rows", "speech", "tokens"]
