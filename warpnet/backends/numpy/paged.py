"""Attention through a paged cache."""

from collections.abc import Iterator

import numpy as np

from warpnet.backends.numpy.attention import attend, attend_in_pieces, split_heads
from warpnet.backends.numpy.rows import Read, spans, upcast
from warpnet.core.dtypes import Array
from warpnet.core.ops import Attention
from warpnet.core.paging import FIRST_PAGE, LENGTH, PAGE_TOKENS, Histories, PagedKV, pages_for


def attend_through_cache(op: Attention, cache: PagedKV, qkv: Array, read: Read) -> Array:
    """A single new token reads its history where it lies; a chunk of a prompt gathers it first."""
    heads, tokens, window = op.heads, len(qkv), op.scores.window
    qkv = qkv.reshape(tokens, -1, heads.size)
    queries, brought = qkv[:, : heads.count], qkv[:, heads.count :].reshape(tokens, 2, heads.kv_count, heads.size)
    stored = read(cache.pool)[:, cache.layer].reshape(-1, 2, PAGE_TOKENS, heads.kv_count, heads.size)
    out = np.zeros(queries.shape, np.float32)
    for span, row, pages in live_sequences(cache.histories, read):
        count, length = span.stop - span.start, row[LENGTH]
        oldest = max(length - count + 1 - window, 0) if window else 0
        if count == 1:
            stored[pages[-1], :, (length - 1) % PAGE_TOKENS] = brought[span.start]
            pieces = [upcast(stored[run, :, places]) for run, places in _runs(pages, oldest, length)]
            out[span.start] = attend_in_pieces(queries[span.start] * op.scale, pieces, length - oldest)
        elif count:
            page, place = locate(pages, length - count, length)
            stored[page, :, place] = brought[span]
            page, place = locate(pages, oldest, length)
            operands = queries[span], upcast(stored[page, 0, place]), upcast(stored[page, 1, place]), out[span]
            q, k, v, result = (split_heads(heads, 1, x) for x in operands)
            attend(q, k, v, result, op.scale, True, window)
    return out


def live_sequences(histories: Histories, read: Read) -> Iterator[tuple[slice, list[int], list[int]]]:
    """For each live sequence: the step's rows that it brings, its row of the histories, and its pages."""
    pages = read(histories.pages).tolist()
    for span, row in zip(spans(histories.sequences, 0, read), read(histories.rows).tolist(), strict=False):
        yield span, row, pages[row[FIRST_PAGE] : row[FIRST_PAGE] + pages_for(row[LENGTH])]


def locate(pages: list[int], start: int, stop: int) -> tuple[Array, Array]:
    """The page of each place from `start` to `stop`, and its row there."""
    numbers, rows = np.divmod(np.arange(start, stop), PAGE_TOKENS)
    return np.array(pages, np.intp)[numbers], rows


def _runs(pages: list[int], start: int, stop: int) -> Iterator[tuple[slice, slice]]:
    """Slices of pages and of their rows that cover the places from `start` to `stop`, so that nothing is copied."""
    while start < stop:
        number, row = divmod(start, PAGE_TOKENS)
        first, count, end = pages[number], 1, min(row + stop - start, PAGE_TOKENS)
        while not row and number + count < stop // PAGE_TOKENS and pages[number + count] == first + count:
            count += 1
        yield slice(first, first + count), slice(row, end)
        start += count * (end - row)
