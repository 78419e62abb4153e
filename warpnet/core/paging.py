"""A decoder's paged cache, and where the sequences of one step live in it.

A token's place is its index in its sequence. Place `p` is row `p % PAGE_TOKENS` of the sequence's page number
`p // PAGE_TOKENS`. Unused places hold arbitrary bits. Within one step no sequence reads a page that another writes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from warpnet.core.operands import Operand, Sequences
from warpnet.core.tensor import Tensor

PAGE_TOKENS = 64

# The columns of `Histories.rows`. Those from TEMPERATURE to PENALTY hold the bits of a float32.
# LENGTH counts this step's tokens too, so the j-th of a sequence's n rows has the place LENGTH - n + j.
# SLOT indexes `Cache.latest`, or is -1 for a chunk of a prompt that is not the last, after which nothing is sampled.
LENGTH, FIRST_PAGE, SLOT, TOP_K, TEMPERATURE, TOP_P, MIN_P, PENALTY, SEED_LOW, SEED_HIGH = range(10)
COLUMNS = 10


def pages_for(tokens: int) -> int:
    """The pages that a sequence of this length takes."""
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Cache(Operand):
    """The one state that ops write. Only the first pages of `keys_values` need have memory."""

    keys_values: Tensor  # the model's dtype, [pages, layers, 2, PAGE_TOKENS, kv_count * size]
    tokens: Tensor  # int32 [pages, PAGE_TOKENS]: the id at each place, for the repetition penalty
    latest: Tensor  # int32 [slots]: the token last sampled for each slot


@dataclass(frozen=True)
class Histories(Operand):
    """Where each of a step's sequences lives in the cache, and how to sample its next token."""

    sequences: Sequences  # with a table: the rows that this step brings for each
    rows: Tensor  # int32 [sequences.count, COLUMNS]; all zeros past the live count
    pages: Tensor  # int32 [P]: every sequence's pages, end to end, each one's starting at its FIRST_PAGE
    decoding: bool  # the step has sequences.count rows, and live sequence i brings exactly row i


@dataclass(frozen=True)
class PagedKV(Operand):
    """One attention layer's keys and values."""

    pool: Tensor  # the model's dtype, [pages, layers, 2, PAGE_TOKENS, kv_count * size]
    layer: int
    histories: Histories

    @property
    def first_page(self) -> Tensor:
        """The layer's part of page 0, `[2, PAGE_TOKENS, width]`. It also names the layer among what ops write."""
        return self.pool.reshape(-1, *self.pool.shape[2:]).rows(self.layer, self.layer + 1).reshape(self.pool.shape[2:])


class StepCapacity(NamedTuple):
    """The most that a packed step holds, which is the key of its graph."""

    tokens: int
    sequences: int
    pages: int
    decoding: bool
