"""One step of a decoder as a single int32 array: ids, positions, a table of sequences, their rows and their pages.

This runs once for each generated token, so it works on `array.array`, whose calls cost a fraction of NumPy's.
"""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from warpnet.core.batch import bucket
from warpnet.core.dtypes import Array
from warpnet.core.operands import STARTS, Sequences
from warpnet.core.paging import COLUMNS, Histories, StepCapacity
from warpnet.core.tensor import Tensor

_PLACE = struct.Struct("=3i")  # LENGTH, FIRST_PAGE and SLOT
_SAMPLING = struct.Struct("=i4f2I")  # TOP_K to SEED_HIGH


@dataclass(frozen=True)
class Sampling:
    """How a sequence's next token is chosen. The defaults take the likeliest one."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0
    seed: int = 0

    @cached_property
    def columns(self) -> bytes:
        """The end of the sequence's row in `Histories.rows`."""
        high, low = divmod(self.seed, 1 << 32)
        return _SAMPLING.pack(self.top_k, self.temperature, self.top_p, self.min_p, self.penalty, low, high)


class Entry(NamedTuple):
    """What one sequence brings to a step."""

    ids: list[int]
    """Its next tokens. -1 stands for the one last sampled in `slot`."""
    length: int
    """Its tokens so far, these included."""
    pages: Sequence[int]
    """Quickest as an `array("i")`."""
    slot: int
    """-1 if nothing is to be sampled."""
    sampling: Sampling = Sampling()
    position_offset: int = 0


def step_bucket(tokens: int, sequences: int, pages: int) -> StepCapacity:
    """The capacity whose graph serves a step of this size."""
    room = 8
    while room < pages:
        room *= 4
    if tokens > sequences:
        return StepCapacity(*bucket(tokens, sequences), room, False)
    if sequences <= 8:
        count = 1 << (sequences - 1).bit_length()
    else:
        count = sequences + -sequences % (8 if sequences <= 64 else 16)
    return StepCapacity(count, count, room, True)


def _sizes(capacity: StepCapacity) -> tuple[int, ...]:
    tokens, sequences, pages, _ = capacity
    return tokens, tokens, STARTS + sequences + 1, sequences * COLUMNS, pages


def _starts(capacity: StepCapacity) -> list[int]:
    """Where each part starts, on 16 bytes, and where the last ends."""
    return [0, *accumulate(size + -size % 4 for size in _sizes(capacity))]


@lru_cache(maxsize=256)
def _frame(tokens: int, sequences: int, pages: int, padded: bool) -> tuple[StepCapacity, list[int]]:
    exact = StepCapacity(tokens, sequences, pages, tokens == sequences)
    capacity = step_bucket(tokens, sequences, pages) if padded else exact
    return capacity, _starts(capacity)


def pack_step(entries: Sequence[Entry], *, padded: bool) -> tuple[StepCapacity, Array]:
    """Pack a step in which each entry brings at least one token, in a bucket if `padded`. Padding is zeros."""
    ids: list[int] = []
    positions: list[int] = []
    table, rows, pages, place = [len(entries), 1, 0, 0], [], array("i"), _PLACE.pack
    for new, length, own_pages, slot, sampling, offset in entries:
        ids += new
        if (count := len(new)) == 1:
            positions.append(offset + length - 1)
        else:
            positions += range(offset + length - count, offset + length)
            table[1] = max(table[1], count)
        table.append(len(ids))
        rows.append(place(length, len(pages), slot) + sampling.columns)
        pages.extend(own_pages)
    capacity, starts = _frame(len(ids), len(entries), len(pages), padded)
    packed = array("i", bytes(4 * starts[-1]))
    parts = array("i", ids), array("i", positions), array("i", table), array("i", b"".join(rows)), pages
    for start, part in zip(starts, parts, strict=False):
        packed[start : start + len(part)] = part
    return capacity, np.frombuffer(packed, np.int32)


def unpack_step(capacity: StepCapacity, packed: Tensor) -> tuple[Tensor, Tensor, Histories]:
    """Views of the ids, positions and histories in an array made by `pack_step`."""
    spans = zip(_starts(capacity), _sizes(capacity), strict=False)
    ids, positions, table, rows, pages = (packed.rows(start, start + size) for start, size in spans)
    sequences = Sequences(capacity.sequences, table)
    return ids, positions, Histories(sequences, rows.reshape(capacity.sequences, COLUMNS), pages, capacity.decoding)
