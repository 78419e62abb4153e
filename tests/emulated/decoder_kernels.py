"""What the kernels of csrc/decode do, and the rotation that they share, in NumPy and from their params alone."""

import numpy as np

from tests.ops import formulas
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, NormKind
from warpnet.backends.numpy.sampling import choose, penalise
from warpnet.core import paging
from warpnet.core.dtypes import NUMPY
from warpnet.core.paging import PAGE_TOKENS


def normalised(p, vectors, rows_in_block):
    assert p.row_threads in (32, 64, 128, 256) and rows_in_block * p.row_threads <= 256
    assert p.k % 4 == 0 < p.k <= 4 * vectors * p.row_threads and p.x % 16 == p.gain % 16 == p.shift % 16 == 0
    gain, shift = (p.read(address, p.k, log=p.constant_reads) for address in (p.gain, p.shift))
    x = formulas.norm(p.read(p.x, p.m, p.k, dtype="float32"), NormKind(p.norm).name, p.eps, gain, shift).values
    return x.astype(NUMPY[p.dtype]).astype(np.float64)


def finish_projection(p, y):
    """Activates and gates the biased sums `y`, adds the residual and writes the result."""
    y = p.activated(y[:, : p.n]) * (y[:, p.n :] if p.gated else 1)
    p.write(p.out, y + p.read(p.residual, p.m, p.n, dtype="float32", absent=0), "float32" if p.fp32_out else None)


def check_layout(p, x_bytes, stage_bytes):
    """The parts of a projection's shared memory follow each other, and fit."""
    assert p.layout_x + x_bytes <= p.layout_ring and stage_bytes <= p.layout_stage_bytes
    assert p.layout_ring + p.stages * p.layout_stage_bytes <= p.layout_bytes <= HOPPER_SHARED_BYTES


def project(p):
    size, tile_rows = int(p.name.rpartition("_")[2]), p.tile_columns << p.gated
    assert 0 < p.blocks <= p.n and 0 < tile_rows <= 32 and 0 < p.stages <= 16
    assert p.k % 32 == p.chunk % 32 == p.x % 16 == p.weight % 16 == 0 < p.chunk
    check_layout(p, p.m * p.layout_x_pitch, tile_rows * p.layout_weight_pitch)
    assert p.layout_x_pitch >= 2 * p.k and p.layout_weight_pitch >= 2 * p.chunk
    assert ("norm" in p.name) == bool(p.norm) and (p.norm or p.m <= size) and (p.fp32_out or not p.residual)
    x = normalised(p, size, p.m) if p.norm else p.read(p.x, p.m, p.k)
    weight = p.read(p.weight, p.n << p.gated, p.k, log=p.constant_reads)
    finish_projection(p, x @ weight.T + p.read(p.bias, p.n << p.gated, absent=0, log=p.constant_reads))


def embed(p):
    p.write(p.out, p.sum_of_sources(), "float32")


def pre(p):
    p.write(p.out, normalised(p, int(p.name.rpartition("_")[2]), 1))


def _places(p, log):
    """For each live row of the step: the row, its sequence's history, and its page and row there."""
    spans = [(row, 1) for row in range(p.count)] if p.decoding else p.spans(log)[0]
    for index, (start, count) in enumerate(spans):
        history, pages = p.history(index, log)
        for row, place in enumerate(range(history[paging.LENGTH] - count, history[paging.LENGTH]), start):
            if place >= 0:
                yield row, history, pages[place // PAGE_TOKENS], place % PAGE_TOKENS


def _rotated(p, log):
    """Every head of every row, rotated. With a cache, this also writes the keys and values there."""
    x = p.read(p.qkv, p.rows, p.heads + 2 * p.kv_heads, p.head_size)
    if p.rotated:
        p.view(p.positions, (p.rows,), "int32", log=log)
        angles = p.gather(p.angles, p.positions, p.rows, p.rotated, "float32")
        for part, gain, eps in zip(np.split(x, [p.heads, p.heads + p.kv_heads], 1), p.gains, p.eps, strict=False):
            part[:] = formulas.rotation(part, angles, p.read(gain, p.head_size, log=log), eps).values
    row_bytes = p.kv_heads * p.head_size * NUMPY[p.dtype].itemsize
    for row, _, page, within in _places(p, p.early_reads if log is None else log) if p.cache else ():
        for index, heads in enumerate(np.split(x[row, p.heads :], 2)):
            p.write(p.cache + (page * p.page_rows + index * PAGE_TOKENS + within) * row_bytes, heads)
    return x.astype(NUMPY[p.dtype]).astype(np.float64)


def rotary(p):
    x = _rotated(p, None)
    p.write(p.out, x[:, : p.heads] if p.cache else x)


def decode(p):
    size, group = int(p.name.rpartition("_")[2]), p.heads // p.kv_heads
    assert p.decoding and p.rows == p.count and p.head_size <= size and p.head_size % 8 == p.rotated % 16 == 0
    assert not any(address % 16 for address in (p.qkv, p.cache, p.angles, p.out, *p.gains))
    assert (2 + min(group, 8)) * size <= 8 * 32 * p.warps and p.warps <= (12 if size == 64 else 8)
    assert min(p.splits, p.least_slices) > 0
    if p.splits > 1:
        blocks = p.rows * p.kv_heads * -(-group // 8)
        assert not p.view(p.counters, (blocks,), "int32", log=p.writes).any()
        p.write(p.partials, np.full((blocks, p.splits, 8, size + 4), np.nan), "float32")
    x, out = _rotated(p, p.constant_reads), np.zeros((p.rows, p.heads, p.head_size))
    width = p.kv_heads * p.head_size
    for row in range(p.rows):
        history, pages = p.history(row, p.constant_reads)
        if length := history[paging.LENGTH]:
            begin, starts = max(length - (p.window or length), 0), (0, PAGE_TOKENS * width * 2)
            old = (p.paged(p.cache + start, pages, begin, length - 1, width, p.constant_reads) for start in starts)
            k, v = (
                np.concatenate([rows.reshape(-1, *new.shape), [new]]).repeat(group, 1)
                for rows, new in zip(old, np.split(x[row, p.heads :], 2), strict=True)
            )
            scores = np.einsum("hd,khd->hk", x[row, : p.heads], k) * p.scale
            weights = np.exp(scores - scores.max(1, keepdims=True))
            out[row] = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v)
    p.write(p.out, out)


def recall(p):
    ids, out = p.view(p.ids, (p.rows,), "int32"), np.zeros(p.rows, np.int32)
    for row, history, page, within in _places(p, p.reads):
        out[row] = ids[row] if ids[row] >= 0 else p.view(p.latest + 4 * history[paging.SLOT], (1,), "int32")[0]
        p.write(p.tokens + 4 * (page * PAGE_TOKENS + within), out[row : row + 1], "int32")
    p.write(p.out, out, "int32")


def sample(p):
    """The scan leaves whole rows for the pick, in place of their peaks."""
    out, scans = np.zeros(p.rows, np.int32), p.name == "sample_scan"
    p.view(p.peaks, (p.rows, -(-p.vocab // 128), 2), "int32", log=p.writes if scans else None)
    for row in range(p.rows):
        history, pages = p.history(row, p.constant_reads)
        length, slot, penalised = history[paging.LENGTH], history[paging.SLOT], p.penalised + 4 * row * p.vocab
        if not length or slot < 0:
            continue
        *filters, penalty = np.array(history[paging.TEMPERATURE : paging.PENALTY + 1], np.int32).view(np.float32)
        logits = p.view(p.logits + 4 * row * p.vocab if scans else penalised, (p.vocab,), "float32")
        if scans:
            if penalty != 1 and np.isfinite(logits).all():
                seen = np.concatenate(
                    [p.view(p.tokens + 4 * PAGE_TOKENS * page, (PAGE_TOKENS,), "int32") for page in pages]
                )
                logits = penalise(logits, seen[:length], penalty)
            p.write(penalised, logits, "float32")
        else:
            seed = (history[paging.SEED_HIGH] % 2**32) << 32 | history[paging.SEED_LOW] % 2**32
            settings = filters[0], history[paging.TOP_K], *filters[1:], seed, length
            out[row] = choose(logits, *settings) if np.isfinite(logits).all() else -1
            p.write(p.latest + 4 * slot, out[row : row + 1].clip(0), "int32")
    if not scans:
        p.write(p.out, out, "int32")


KERNELS = {function.__name__: function for function in (project, embed, pre, rotary, decode, recall, sample)}
