"""What a block is given besides its rows, and the loop over a network's blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from warpnet.core.operands import Sequences
from warpnet.core.paging import KVState, PagedKV
from warpnet.core.tensor import Tensor

if TYPE_CHECKING:
    from warpnet.core.ops.cross_attention import EncodedKV
    from warpnet.core.recurrence import RecurrentState, SlotState
    from warpnet.models.layers.attention import SelfAttention
    from warpnet.models.layers.delta import DeltaNet


@dataclass(frozen=True)
class Forward:
    """One forward pass: how its rows divide into sequences, and where its layers keep their state."""

    sequences: Sequences
    positions: Tensor | None = None
    caches: Mapping[KVState, PagedKV] = field(default_factory=dict)
    """Empty for a pass that keeps nothing."""
    keep: Callable[[Tensor], Tensor] | None = None
    """Picks the rows whose results are wanted. Once the last block has attended, the others need no more work."""
    slots: Mapping[RecurrentState, SlotState] = field(default_factory=dict)
    """As `caches`, for recurrent layers."""
    encoded: EncodedKV | None = None
    """What cross-attention reads."""


class Block(Protocol):
    """One layer of a transformer, which each family writes for itself."""

    @property
    def attention(self) -> SelfAttention | DeltaNet:
        """The layer that mixes tokens, and so declares the block's state."""

    def __call__(self, x: Tensor, forward: Forward) -> Tensor: ...


def run_blocks(blocks: Sequence[Block], x: Tensor, forward: Forward) -> Tensor:
    """`x` after each block in turn."""
    whole = replace(forward, keep=None)
    for block in blocks[:-1]:
        x = block(x, whole)
    return blocks[-1](x, forward)
