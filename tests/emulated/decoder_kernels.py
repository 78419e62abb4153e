"""What the kernels of csrc/decode do, and the rotation that they share, in NumPy and from their params alone."""

import numpy as np
from ml_dtypes import float8_e4m3fn

from tests.ops import formulas
from warpnet.backends.cuda.interface.attention import DECODE_KERNELS
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, NormKind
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


def post_norm(p):
    assert p.width % 4 == p.x % 16 == p.gain % 16 == p.residual % 16 == p.out % 16 == 0 < p.width <= 8192
    x, residual = (p.read(address, p.rows, p.width, dtype="float32") for address in (p.x, p.residual))
    normed = formulas.norm(x, "rms", p.eps, p.read(p.gain, p.width, dtype="float32", log=p.constant_reads)).values
    p.write(p.out, (residual + normed) * p.scale, "float32")


def _rotated(p, places, log):
    """Every head of every row, rotated. This also writes the keys and values of the rows in `places` to the cache."""
    x = p.read(p.qkv, p.rows, p.heads + 2 * p.kv_heads, p.head_size)
    if p.rotated:
        p.view(p.positions, (p.rows,), "int32", log=log)
        angles = p.gather(p.angles, p.positions, p.rows, p.rotated, "float32")
        for part, gain, eps in zip(np.split(x, [p.heads, p.heads + p.kv_heads], 1)[:2], p.gains, p.eps, strict=False):
            part[:] = formulas.rotation(part, angles, p.read(gain, p.head_size, log=log), eps).values
    if p.value_norm:
        x[:, -p.kv_heads :] = formulas.norm(x[:, -p.kv_heads :], "rms", p.eps[2]).values
    x = x.astype(NUMPY[p.dtype]).astype(np.float64)
    if p.fp8:
        x[:, p.heads :] = x[:, p.heads :].clip(-448, 448).astype(float8_e4m3fn)
    row_bytes = p.kv_heads * p.head_size * p.cache_itemsize
    for row, sequence, place in places:
        stored = p.page(sequence, place, p.early_reads if log is None else log) * p.page_rows + place % PAGE_TOKENS
        for index, heads in enumerate(np.split(x[row, p.heads :], 2)):
            at = p.cache + (stored + index * PAGE_TOKENS) * row_bytes
            p.write(at, *((heads.astype(float8_e4m3fn).view(np.uint8), "uint8") if p.fp8 else (heads,)))
    return x


def rotary(p):
    decodes = p.decode_count(p.early_reads)
    x = _rotated(p, [place for place in p.places(p.early_reads) if place[0] >= decodes] if p.cache else [], None)
    p.write(p.out, x[:, : p.heads] if p.cache else x)


def scaled(p, products):
    return (p.cap * np.tanh(products / p.cap) if p.cap else products) * p.scale


def weights(p, scores, log=None):
    """The softmax of `[head, query, key]`, beside any sinks."""
    sinks = p.read(p.sinks, p.heads, 1, 1, dtype="float32", absent=-np.inf, log=log)
    return formulas.softmax(np.concatenate([np.broadcast_to(sinks, (*scores.shape[:2], 1)), scores], 2)).values[..., 1:]


def decode(p):
    kernel = next(each for each in DECODE_KERNELS if each.kernel == p.name)
    size, group, each, log = kernel.size, p.heads // p.kv_heads, p.rows_each, p.constant_reads
    assert each == (1 if p.table else p.length) and kernel.fp8 == p.fp8 and not (p.fp8 and p.head_size % 16)
    assert kernel.rows > 1 or not (p.cap or p.sinks or p.value_norm)
    assert each <= kernel.rows and p.head_size <= size and p.head_size % 8 == p.rotated % 16 == 0
    assert not any(address % 16 for address in (p.qkv, p.cache, p.angles, p.out, *p.gains))
    assert kernel.rows > 1 or (2 + min(group, 8)) * size <= 8 * 32 * p.warps
    assert p.warps <= kernel.most_warps and 8 * 32 * p.warps % size == 0
    assert min(p.splits, p.least_slices) > 0
    if p.splits > 1:
        blocks = p.count * p.kv_heads * -(-each * group // 8)
        assert not p.view(p.counters, (blocks,), "int32", log=p.writes).any()
        p.write(p.partials, np.full((blocks, p.splits, 8, size + 4), np.nan), "float32")
    places = [place for place in p.places(log) if not p.table or place[1] < p.decode_count(log)]
    x, width = _rotated(p, places, log), p.kv_heads * p.head_size
    for row, sequence, place in places:
        begin, first_new = max(place + 1 - (p.window or place + 1), 0), place - row % each
        old = (
            p.paged(p.cache + at, sequence, begin, first_new, width, log)
            for at in (0, PAGE_TOKENS * width * p.cache_itemsize)
        )
        new = np.split(x[row - place + max(begin, first_new) : row + 1, p.heads :], 2, axis=1)
        k, v = (
            np.concatenate([a.reshape(-1, *b.shape[1:]), b]).repeat(group, 1) for a, b in zip(old, new, strict=True)
        )
        scores = scaled(p, np.einsum("hd,khd->hk", x[row, : p.heads], k))
        out = np.einsum("hk,khd->hd", weights(p, scores[:, None], log)[:, 0], v)
        p.write(p.out + 2 * row * out.size, out)


KERNELS = {function.__name__: function for function in (project, embed, pre, post_norm, rotary, decode)}
