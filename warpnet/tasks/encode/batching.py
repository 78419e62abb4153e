"""Divides inputs into batches by a budget of tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from warpnet.core.dtypes import Array

T = TypeVar("T")

_MAX_SEQUENCES = 2048  # bounds a batch's output
_MAX_SPREAD = 8  # attention visits sequences x longest length places; this many budgets is the most it should


@dataclass(frozen=True)
class Group(Generic[T]):
    """The inputs of one batch."""

    indices: Array
    rows: list[T]
    lengths: list[int]


def most_sequences(longest: int, budget: int) -> int:
    """The most sequences that may share a batch with one of this length."""
    return min(_MAX_SEQUENCES, _MAX_SPREAD * budget // longest)


def chunk_spans(sizes: Array, chunk_size: int) -> list[tuple[int, int]]:
    """Consecutive spans whose `sizes` add up to about `chunk_size`. The first is small, so that work starts soon."""
    totals = np.cumsum(sizes)
    starts = np.searchsorted(totals, np.arange(chunk_size // 4, totals[-1], chunk_size))
    return list(pairwise(sorted({0, *starts.tolist(), len(sizes)})))


def groups(chunks: Iterable[tuple[list[T], list[int]]], budget: int) -> Iterator[Group[T]]:
    """Batches of similar lengths, from chunks of rows and their lengths.

    What does not fill a batch waits for the next chunk. So all batches but the last are nearly full, and a GPU
    records few graphs.
    """
    waiting: Group[T] = Group(np.empty(0, np.intp), [], [])
    seen = 0
    for new_rows, new_lengths in chunks:
        indices = np.concatenate([waiting.indices, np.arange(seen, seen + len(new_rows))])
        rows, lengths = waiting.rows + new_rows, np.array(waiting.lengths + new_lengths)
        seen += len(new_rows)
        order = np.argsort(-lengths, kind="stable")
        indices, lengths, rows = indices[order], lengths[order], [rows[place] for place in order.tolist()]
        totals = np.cumsum(lengths)
        start = 0
        while True:
            fits = int(np.searchsorted(totals, totals[start] - lengths[start] + budget, side="right"))
            stop = max(start + 1, min(fits, start + most_sequences(int(lengths[start]), budget)))
            waiting = Group(indices[start:stop], rows[start:stop], lengths[start:stop].tolist())
            if stop == len(rows):
                break
            yield waiting
            start = stop
    if waiting.rows:
        yield waiting
