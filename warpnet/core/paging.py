"""A decoder's paged cache, and where the sequences of one step live in it.

A token's *place* is its index in its sequence. Place `p` is row `p % PAGE_TOKENS` of the sequence's page number
`p // PAGE_TOKENS`. Unused places hold arbitrary bits.
"""

from dataclasses import dataclass

from warpnet.core.operands import Heads, Operand, Sequences
from warpnet.core.tensor import Tensor

PAGE_TOKENS = 64
SHORT_PAGES = 8
"""A block table with room for only this many pages for each sequence tells a kernel's chooser that none is longer."""


def pages_for(tokens: int) -> int:
    """The pages that a sequence of this length takes."""
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, eq=False)
class KVState:
    """What one attention layer keeps between steps: the keys and values of the last `window` tokens, or of all."""

    heads: Heads
    dtype: str
    window: int | None = None


@dataclass(frozen=True)
class BlockTable(Operand):
    """The rows that each sequence brings to a step, and the pages that hold it.

    A step's first sequences are *decodes*, which continue a reply, and the rest are *chunks* of prompts. If `sequences`
    has no table, all are decodes with equally many rows. Otherwise `decodes` counts them, and each has one row.

    A chunk may read a page that an earlier chunk of the same step writes. No other page is both shared and written.
    """

    sequences: Sequences
    lengths: Tensor  # int32 [sequences.count]: with this step's rows, which take the last places; 0 for padding
    first_pages: Tensor  # int32 [sequences.count]: where each sequence starts in `pages`
    pages: Tensor  # int32 [P]: every sequence's pages, end to end. Those that no query sees may be -1
    decodes: Tensor | None = None  # int32 [1]; None stands for 0


@dataclass(frozen=True)
class PagedKV(Operand):
    """One attention layer's keys and values. Only the pages in use need have memory.

    An *FP8 cache* is uint8, and holds the nearest e4m3 number to each element, without a scale: at most ±448.
    """

    pool: Tensor  # the model's dtype or uint8, [pages, layers, 2, PAGE_TOKENS, kv_count * size]
    layer: int
    table: BlockTable

    @property
    def fp8(self) -> bool:
        """Whether it is an FP8 cache."""
        return self.pool.dtype == "uint8"

    @property
    def first_page(self) -> Tensor:
        """The layer's part of page 0, `[2, PAGE_TOKENS, width]`. It also names the layer among what ops write."""
        return self.pool.reshape(-1, *self.pool.shape[2:]).rows(self.layer, self.layer + 1).reshape(self.pool.shape[2:])


@dataclass(frozen=True)
class TokenHistory(Operand):
    """Every sequence's token ids, paged like the cache.

    The sampler adds to it, so a token reaches the next step without passing through the host.
    """

    tokens: Tensor  # int32 [pages, PAGE_TOKENS]
    table: BlockTable
