"""What several kinds of kernel share."""

from dataclasses import dataclass
from enum import IntEnum

from warpnet.backends.cuda.interface.structs import IntsIn, Struct
from warpnet.core import operands, paging

HOPPER_SHARED_BYTES = 227 * 1024  # the most that a block may take
HALF_SHARED_BYTES = 113 * 1024  # with no more than this, a block can start beside one of the previous kernel's
PORTABLE_SHARED_BYTES = 99 * 1024  # the limit of sm_86 and sm_89, static shared memory included

PAGE_TOKENS = paging.PAGE_TOKENS
# The columns of a table of sequences.
LIVE_COUNT, LONGEST, POOL_SKIP, STARTS = operands.LIVE_COUNT, operands.LONGEST, operands.POOL_SKIP, operands.STARTS

Dtype = IntEnum("Dtype", "float32 float16 bfloat16 int32 uint8", start=0)
Activation = IntEnum("Activation", "none gelu gelu_tanh silu relu tanh", start=0)
NormKind = IntEnum("NormKind", "none layer rms l2", start=0)


@dataclass(kw_only=True)
class SequenceParams(Struct):
    """How rows divide into sequences; see `Sequences` in warpnet/core/operands.py."""

    table: IntsIn = None  # null: `count` sequences of `length` rows
    count: int = 0
    length: int = 0


@dataclass(kw_only=True)
class OverlapParams(Struct):
    """How a kernel of a decoder's step overlaps its neighbours; see csrc/decode/overlap.cuh. `plan_overlap` sets it."""

    constants: bool = False  # no kernel that may still be running writes the weights
    early: bool = False  # the next kernel may start before the previous one has ended
    dry_run: bool = True  # while it waits, the kernel runs through its code without data
