"""Attention through a paged cache. A token's *place* is its index in its sequence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpnet.backends.numpy.attention import Scoring, attend, attend_in_pieces, split_heads
from warpnet.backends.numpy.rows import Read, spans, upcast
from warpnet.core.dtypes import Array
from warpnet.core.ops import Attention
from warpnet.core.paging import PAGE_TOKENS, BlockTable, PagedKV, pages_for
from warpnet.formats import fp8


class LiveSequence(NamedTuple):
    """One sequence of a step. `pages` may run on into those of the next."""

    number: int
    rows: slice
    length: int
    pages: list[int]

    @property
    def cached(self) -> int:
        """The place of its first row."""
        return int(self.length - (self.rows.stop - self.rows.start))

    def locate(self, start: int, stop: int) -> tuple[Array, Array]:
        """The page of each place from `start` to `stop`, and its row there."""
        numbers, rows = np.divmod(np.arange(start, stop), PAGE_TOKENS)
        return np.array(self.pages, np.intp)[numbers], rows


def live_sequences(table: BlockTable, rows: int, read: Read) -> Iterator[LiveSequence]:
    """The sequences of a step of this many rows, without its padding."""
    pages, lengths, firsts = (read(tensor).tolist() for tensor in (table.pages, table.lengths, table.first_pages))
    for number, (span, length, first) in enumerate(
        zip(spans(table.sequences, rows, read), lengths, firsts, strict=False)
    ):
        if length:  # the sampler and the drafts write up to a page past the length
            yield LiveSequence(number, span, length, pages[first : first + pages_for(length) + 1])


def attend_through_cache(op: Attention, cache: PagedKV, qkv: Array, read: Read) -> Array:
    """One new token reads the cached keys and values where they lie; several gather them first."""
    heads, tokens, window = op.heads, len(qkv), op.scores.window
    qkv = qkv.reshape(tokens, -1, heads.size)
    queries, brought = qkv[:, : heads.count], qkv[:, heads.count :].reshape(tokens, 2, heads.kv_count, heads.size)
    stored = read(cache.pool)[:, cache.layer].reshape(-1, 2, PAGE_TOKENS, heads.kv_count, heads.size)
    out, scoring = np.zeros(queries.shape, np.float32), Scoring.of(op, read)
    widen = fp8.widen if cache.fp8 else upcast
    if cache.fp8:
        brought = _to_codes(brought)
    for sequence in live_sequences(cache.table, tokens, read):
        _, span, length, pages = sequence
        cached = sequence.cached
        oldest = max(cached + 1 - window, 0) if window else 0
        if cached == length - 1:
            stored[pages[cached // PAGE_TOKENS], :, cached % PAGE_TOKENS] = brought[span.start]
            pieces = [widen(stored[run, :, places]) for run, places in _runs(pages, oldest, length)]
            out[span.start] = attend_in_pieces(queries[span.start], pieces, length - oldest, scoring)
        elif cached < length:
            page, place = sequence.locate(cached, length)
            stored[page, :, place] = brought[span]
            page, place = sequence.locate(oldest, length)
            operands = queries[span], widen(stored[page, 0, place]), widen(stored[page, 1, place]), out[span]
            q, k, v, result = (split_heads(heads, 1, x) for x in operands)
            attend(q, k, v, result, scoring)
    return out


def _to_codes(values: Array) -> Array:
    from ml_dtypes import float8_e4m3fn

    codes: Array = values.clip(-fp8.LARGEST, fp8.LARGEST).astype(float8_e4m3fn).view(np.uint8)
    return codes


def _runs(pages: list[int], start: int, stop: int) -> Iterator[tuple[slice, slice]]:
    """Slices of pages and of their rows that cover the places from `start` to `stop`, so that nothing is copied."""
    while start < stop:
        number, row = divmod(start, PAGE_TOKENS)
        first, count, end = pages[number], 1, min(row + stop - start, PAGE_TOKENS)
        while not row and number + count < stop // PAGE_TOKENS and pages[number + count] == first + count:
            count += 1
        yield slice(first, first + count), slice(row, end)
        start += count * (end - row)
