"""What the ops of `core.decoder_ops` compute."""

from collections.abc import Iterator

import numpy as np

from warpnet.backends.cpu.attention import attend, attend_in_pieces, split_heads
from warpnet.backends.cpu.rows import Read, linear, normalize, rotate, spans, wide
from warpnet.backends.cpu.sampling import choose, penalise
from warpnet.core.decoder_ops import CachedAttention, Project, Recall, Sample
from warpnet.core.dtypes import Array, rounded
from warpnet.core.paging import (
    FIRST_PAGE,
    LENGTH,
    PAGE_TOKENS,
    PENALTY,
    SEED_HIGH,
    SEED_LOW,
    SLOT,
    TEMPERATURE,
    TOP_K,
    Histories,
    pages_for,
)


def project(op: Project, read: Read) -> Array:
    """The norm's result is rounded to the weight's dtype, as it is for a GPU's tensor cores."""
    x = wide(read(op.x))
    return linear(x if op.norm is None else rounded(normalize(x, op.norm, read), op.weight.dtype), op, read)


def recall(op: Recall, read: Read) -> Array:
    """The step's ids, which are also written to the cache."""
    ids, out = read(op.ids), np.zeros(op.ids.shape, np.int32)
    for span, row, pages in _sequences(op.histories, read):
        out[span] = np.where(ids[span] == -1, read(op.cache.latest)[row[SLOT]], ids[span])
        read(op.cache.tokens)[_locate(pages, row[LENGTH] - len(out[span]), row[LENGTH])] = out[span]
    return out


def cached_attention(op: CachedAttention, read: Read) -> Array:
    """A single new token reads its history where it lies; a chunk of a prompt gathers it first."""
    heads, tokens = op.heads, op.qkv.shape[0]
    qkv = read(op.qkv).astype(np.float32).reshape(tokens, -1, heads.size)
    if op.rotation is not None:
        rotate(qkv, heads, op.rotation, read)
        qkv = rounded(qkv, op.qkv.dtype)
    queries, brought = qkv[:, : heads.count], qkv[:, heads.count :].reshape(tokens, 2, heads.kv_count, heads.size)
    stored = read(op.cache.keys_values)[:, op.layer].reshape(-1, 2, PAGE_TOKENS, heads.kv_count, heads.size)
    out = np.zeros(queries.shape, np.float32)
    for span, row, pages in _sequences(op.histories, read):
        count, length = span.stop - span.start, row[LENGTH]
        oldest = max(length - count + 1 - op.window, 0) if op.window else 0
        if count == 1:
            stored[pages[-1], :, (length - 1) % PAGE_TOKENS] = brought[span.start]
            pieces = [wide(stored[run, :, places]) for run, places in _runs(pages, oldest, length)]
            out[span.start] = attend_in_pieces(queries[span.start] * op.score_scale, pieces, length - oldest)
        elif count:
            page, place = _locate(pages, length - count, length)
            stored[page, :, place] = brought[span]
            page, place = _locate(pages, oldest, length)
            operands = queries[span], wide(stored[page, 0, place]), wide(stored[page, 1, place]), out[span]
            q, k, v, result = (split_heads(heads, 1, x) for x in operands)
            attend(q, k, v, result, op.score_scale, True, op.window)
    return out


def sample(op: Sample, read: Read) -> Array:
    """Each sequence's token, by the settings in its row of the histories."""
    out = np.zeros(op.logits.shape[0], np.int32)
    for index, (_, row, pages) in enumerate(_sequences(op.histories, read)):
        if row[SLOT] < 0:
            continue
        logits, bits = read(op.logits)[index], read(op.histories.rows)[index]
        temperature, top_p, min_p, penalty = bits[TEMPERATURE : PENALTY + 1].view(np.float32).tolist()
        seed = (row[SEED_HIGH] % 2**32) << 32 | row[SEED_LOW] % 2**32
        if np.isfinite(logits).all():
            if penalty != 1:
                logits = penalise(logits, read(op.cache.tokens)[pages].reshape(-1)[: row[LENGTH]], penalty)
            out[index] = choose(logits, temperature, row[TOP_K], top_p, min_p, seed, row[LENGTH])
        else:
            out[index] = -1
        read(op.cache.latest)[row[SLOT]] = max(out[index], 0)
    return out


def _sequences(histories: Histories, read: Read) -> Iterator[tuple[slice, list[int], list[int]]]:
    """For each live sequence: the step's rows that it brings, its row of the histories, and its pages."""
    pages = read(histories.pages).tolist()
    for span, row in zip(spans(histories.sequences, 0, read), read(histories.rows).tolist(), strict=False):
        yield span, row, pages[row[FIRST_PAGE] : row[FIRST_PAGE] + pages_for(row[LENGTH])]


def _locate(pages: list[int], start: int, stop: int) -> tuple[Array, Array]:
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
