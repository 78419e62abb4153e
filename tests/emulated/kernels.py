"""What each kernel does, in NumPy and from its params alone: backends/cuda/interface/ as code."""

import math
import re

import numpy as np
from ml_dtypes import float8_e4m3fn

from tests.emulated import (
    convolution_kernels,
    decoder_kernels,
    delta_kernels,
    expert_kernels,
    quantized_kernels,
    speech_kernels,
    tensor_kernels,
    token_kernels,
)
from tests.ops import formulas
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, Activation, Dtype, NormKind
from warpnet.backends.cuda.interface.elementwise import Combine
from warpnet.backends.cuda.interface.rows import Pooling
from warpnet.backends.numpy.activations import activate
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import STARTS
from warpnet.core.paging import PAGE_TOKENS


class Call:
    """One launch. Its params are attributes, and an absent one is zero."""

    def __init__(self, find, kernel, params):
        self.name, _, self.dtype = kernel.partition(".")
        self.reads, self.early_reads, self.writes = [], [], []
        self._find = find
        vars(self).update(params)

    def __getattr__(self, name):
        return 0

    @property
    def constant_reads(self):
        """The log of what a decoder's kernel reads before it waits, if it is told that it may."""
        return self.early_reads if self.constants else self.reads

    @property
    def cache_itemsize(self):
        return 1 if self.fp8 else NUMPY[self.dtype].itemsize

    def view(self, address, shape, dtype=None, strides=None, log=None):
        dtype = NUMPY[dtype or self.dtype]
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = [dtype.itemsize * s for s in strides or (math.prod(shape[i + 1 :]) for i in range(len(shape)))]
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        memory = self._find(address - before, sum(map(abs, reaches)) + dtype.itemsize)
        assert memory is not None, f"{self.name} touches memory that the device cannot reach"
        assert address % dtype.itemsize == 0
        (self.reads if log is None else log).append(memory)
        return np.ndarray(shape, dtype, memory, before, strides)

    def read(self, address, *shape, absent=None, **options):
        return self.view(address, shape, **options).astype(np.float64) if address else absent

    def write(self, address, values, dtype=None, strides=None):
        self.view(address, values.shape, dtype, strides, self.writes)[...] = values

    def gather(self, table, ids, rows, width, dtype=None):
        indices = self.view(ids, (rows,), "int32")
        assert indices.min() >= 0
        return self.view(table, (int(indices.max()) + 1, width), dtype)[indices].astype(np.float64)

    def sum_of_sources(self):
        shape, pairs = (self.rows, self.width), zip(self.sources, self.ids, strict=True)
        return sum(self.gather(at, ids, *shape) if ids else self.read(at, *shape) for at, ids in pairs if at)

    def spans(self, log=None):
        """Each live sequence's first row and length, and the tokens that pooling skips."""
        if not self.table:
            return [(index * self.length, self.length) for index in range(self.count)], 0
        log = self.early_reads if log is None else log
        table = self.view(self.table, (STARTS + self.count + 1,), "int32", log=log).tolist()
        live, longest, skip = table[:STARTS]
        spans = [(table[at], table[at + 1] - table[at]) for at in range(STARTS, STARTS + live)]
        assert spans and all(0 <= length <= longest for _, length in spans)
        return spans, skip

    def decode_count(self, log):
        return int(self.view(self.decodes, (1,), "int32", log=log)[0]) if self.decodes else 0

    def length_of(self, sequence, log):
        return int(self.view(self.lengths + 4 * sequence, (1,), "int32", log=log)[0])

    def places(self, log):
        """For each live row of a decoder's step: the row, its sequence, and its place there."""
        for sequence, (start, count) in enumerate(self.spans(log)[0]):
            if length := self.length_of(sequence, log):
                yield from ((start + row, sequence, length - count + row) for row in range(count))

    def page(self, sequence, place, log=None):
        first = int(self.view(self.first_pages + 4 * sequence, (1,), "int32", log=log)[0])
        page = int(self.view(self.pages + 4 * (first + place // PAGE_TOKENS), (1,), "int32", log=log)[0])
        assert page >= 0, "the page has been freed"
        return page

    def paged(self, address, sequence, begin, end, width, log=None):
        """The rows of a sequence's places from `begin` to `end`."""
        parts = [np.empty((0, width))]
        for first in range(begin - begin % PAGE_TOKENS, end, PAGE_TOKENS):
            rows = range(max(begin - first, 0), min(end - first, PAGE_TOKENS))
            row = self.page(sequence, first, self.early_reads if log is None else log) * self.page_rows + rows.start
            at = address + row * width * self.cache_itemsize
            stored = self.view(at, (len(rows), width), "uint8" if self.fp8 else None, log=log)
            parts.append((stored.view(float8_e4m3fn) if self.fp8 else stored).astype(np.float64))
        return np.concatenate(parts)

    def activated(self, x):
        name = Activation(self.activation).name if self.activation else None
        return activate(np.array(x, np.float32, order="C", ndmin=1), name).reshape(x.shape)


def _softmax(x):
    peak = x.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.where(peak == -np.inf, 0, peak))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def _gemm(p):
    hopper = re.fullmatch(r"gemm_(cooperative|pingpong|split|swapped)(_gated|_fp32)?_(?:\d+x)?(\d+)", p.name)
    assert min(p.m, p.n, p.k, p.batch) > 0
    assert p.dtype == "float32" or p.x % 16 == p.weight % 16 == p.k % 8 == 0
    assert p.batch == 1 or not (hopper or "gemv" in p.name)
    assert p.m <= (16 if "wide" in p.name else 8) or "gemv" not in p.name or p.name == "gemv_simt"
    if hopper:
        assert hopper[2] == ("_gated" if p.gated else "_fp32" if p.fp32_out else None)
        assert p.blocks > 0 and p.blocks % p.cluster == 0
        assert p.layout_ring + p.stages * p.layout_stage_bytes <= p.layout_bytes <= HOPPER_SHARED_BYTES
    if not hopper or hopper[1] == "swapped":
        assert not (p.stats_in or p.stats_out)
    if hopper and hopper[1] == "swapped":
        across = -(-p.n // (p.tile_columns >> p.gated))
        assert p.rows_aligned and p.tile_columns <= int(hopper[3]) and p.blocks // across * p.tile_rows >= p.m
    rows = p.n * (2 if p.gated else 1)
    weight = p.read(p.weight, p.batch, rows, p.k, log=p.early_reads if p.weight_is_constant else None)
    x = p.read(p.x, p.batch, p.m, p.k)
    if "_mma" in p.name and p.cluster > 1:
        assert p.fp32_out and p.batch == 1 and not (p.bias or p.residual or p.gated)
        parts = np.array_split(np.arange(p.k), p.cluster)
        return p.write(p.out, np.stack([x[0][:, part] @ weight[0][:, part].T for part in parts]), "float32")
    _end_gemm(p, x @ weight.swapaxes(1, 2), hopper)


def _finish(p):
    _end_gemm(p, p.read(p.x, p.cluster, p.m, p.n << p.gated, dtype="float32").sum(0, keepdims=True), None)


def _end_gemm(p, y, hopper):
    rows = y.shape[-1]
    assert not (p.fp32_out and (p.activation or p.gated or p.stats_in or p.stats_out))
    result = "float32" if p.fp32_out else p.dtype
    residual = p.read(p.residual, p.batch, p.m, p.n, dtype=result, absent=0)
    if p.stats_in:
        parts = p.read(p.stats_in, p.stats_in_parts, p.m, 2, dtype="float32")
        means, variances = parts[..., :1], parts[..., 1:]
        scale = (means.var(0) + variances.mean(0) + p.eps) ** -0.5
        y, residual = (y, residual * scale) if p.stats_scale_residual else (y * scale, residual)
        y -= means.mean(0) * scale * p.read(p.shift, rows, absent=0)
    if p.bias:
        assert not hopper or p.bias % 4 == p.vector_pitch % 2 == 0
        y += p.read(p.bias, rows // p.n, p.n, strides=(p.vector_pitch or p.n, 1)).ravel()
    y = p.activated(y[..., : p.n]) * (y[..., p.n :] if p.gated else 1) + residual
    if p.stats_out:
        tile = int(hopper[3]) // (2 if p.gated else 1)
        chunks = y.reshape(p.m, -1, math.gcd(tile, 64)).swapaxes(0, 1).astype(np.float64)
        means = chunks.mean(-1, keepdims=True) * (NormKind(p.norm).name == "layer")
        p.write(p.stats_out, np.concatenate([means, ((chunks - means) ** 2).mean(-1, keepdims=True)], -1), "float32")
        y = y * p.read(p.gain, p.n, absent=1)
    p.write(p.out, y, result)


def _attention(p):
    family, largest = re.match(r"attention_([a-z]+)(\d+)", p.name).groups()
    assert p.head_size <= int(largest) and p.blocks > 0 and p.name.endswith("paged") == bool(p.pages)
    if family not in ("unaligned", "simt"):
        assert p.q % 16 == p.k % 16 == p.v % 16 == p.q_pitch % 8 == p.kv_pitch % 8 == p.head_size % 8 == 0
    assert "mma" not in family or (p.scale > 0 and not p.bias)
    assert "general" in p.name or "fp8" in p.name or not (p.cap or p.sinks or p.fp8)
    assert family != "wgmma" or (("fp8" in p.name) == p.fp8 and not (p.fp8 and p.head_size % 16))
    assert family != "unaligned" or not p.fp8

    def heads(address, first, rows, pitch, count):
        address += first * pitch * NUMPY[p.dtype].itemsize
        values = p.read(address, count, rows, p.head_size, strides=(p.head_size, pitch, 1))
        return values.repeat(p.heads // count, 0)

    for index, (start, length) in enumerate(p.spans()[0]):
        first, keys = (start, length) if p.table else (index * p.key_length, p.key_length)
        if p.pages:
            if index < p.decode_count(p.early_reads) or not (end := p.length_of(index, p.early_reads)):
                continue
            begin = max(end - length + 1 - (p.window or end), 0)
            begin -= begin % PAGE_TOKENS
            keys, stored = end - begin, (p.paged(address, index, begin, end, p.kv_pitch) for address in (p.k, p.v))
            k, v = (x.reshape(keys, p.kv_heads, -1).swapaxes(0, 1).repeat(p.heads // p.kv_heads, 0) for x in stored)
        else:
            k, v = (heads(address, first, keys, p.kv_pitch, p.kv_heads) for address in (p.k, p.v))
        scores = decoder_kernels.scaled(p, heads(p.q, start, length, p.q_pitch, p.heads) @ k.swapaxes(1, 2))
        ahead = np.arange(keys) - np.arange(keys - length, keys)[:, None]
        if p.bias:
            bias = p.read(p.bias, p.heads, 2 * p.bias_reach + 1, dtype="float32")
            scores += bias[:, p.bias_reach + ahead.clip(-p.bias_reach, p.bias_reach)]
        scores[:, ((ahead > 0) & p.causal) | (abs(ahead) >= (p.window or np.inf))] = -np.inf
        out = p.out + start * p.heads * p.head_size * NUMPY[p.dtype].itemsize
        p.write(out, (decoder_kernels.weights(p, scores) @ v).swapaxes(0, 1))


def _rows(p):
    held, threads, itemsize = p.name.partition("_")[2], p.row_threads, NUMPY[p.dtype].itemsize
    assert threads in (1, 2, 4, 8, 16, *range(32, 513, 32)) and (p.cluster == 1 or threads > 32)
    lead = max((p.out + row * p.width * itemsize) % 16 for row in range(min(p.rows, 16)))
    assert held == "streaming" or lead + p.width * itemsize <= 16 * int(held) * threads * p.cluster
    x = p.sum_of_sources()
    if p.name.startswith("softmax"):
        x = _softmax(x)
    elif p.name.startswith("logsoftmax"):
        x -= np.logaddexp.reduce(x, -1, keepdims=True)
    elif p.norm:
        x = formulas.norm(x, NormKind(p.norm).name, p.eps, p.read(p.weight, p.width), p.read(p.bias, p.width)).values
    p.write(p.out, x)


def _pool(p):
    out, (spans, skip) = np.zeros((p.count, p.width)), p.spans()
    for index, (start, length) in enumerate(spans):
        tokens = p.read(p.x + start * p.width * NUMPY[p.dtype].itemsize, length, p.width)
        out[index] = formulas.pool(tokens, Pooling(p.mode).name, skip).values
    p.write(p.out, out, "float32", (p.out_pitch, 1))


def _map(p):
    shape, source = (p.shape[: p.rank], Dtype(p.in_dtype).name) if p.name == "map_strided" else ((p.count,), p.dtype)
    assert math.prod(shape) == p.count > 0
    arithmetic = np.int32 if source == "int32" else np.float32
    x = p.view(p.a, shape, source, p.a_strides[: p.rank]).astype(arithmetic)
    if p.combine:
        other = p.view(p.b, shape, source, p.b_strides[: p.rank]).astype(arithmetic) if p.b else arithmetic(p.scalar)
        x = getattr(np, Combine(p.combine).name)(x, other)
    p.write(p.out, p.activated(x) if p.activation else x, p.dtype or Dtype(p.out_dtype).name)


def _copy(p):
    assert p.source % 16 == p.out % 16 == 0 < p.count
    p.write(p.out, p.view(p.source, (16 * p.count,), "uint8"), "uint8")


def _repack(p):
    strides = (p.rows * p.columns, *((1, p.rows) if p.transposed else (p.columns, 1)))
    matrices = p.read(p.source, p.batch, p.rows, p.columns, strides=strides)
    p.write(p.out, np.pad(matrices, ((0, 0), (0, 0), (0, p.pitch - p.columns))))


def _clear(p):
    p.write(p.out, np.zeros(p.count), "int32")


def _patches(p):
    pixels = p.read(p.pixels, p.images, p.height, p.width, p.channels, dtype=Dtype(p.pixel_dtype).name)
    scale, offset = (p.read(address, p.channels, dtype="float32") for address in (p.scale, p.offset))
    p.write(p.out, formulas.patches(pixels, p.size, scale, offset).values)


_KERNELS = {"gemv": _gemm, "finish": _finish, "norm": _rows, "sumnorm": _rows, "softmax": _rows} | {
    function.__name__[1:]: function for function in (_gemm, _attention, _pool, _map, _copy, _repack, _clear, _patches)
}
_KERNELS |= delta_kernels.KERNELS
_KERNELS |= decoder_kernels.KERNELS | quantized_kernels.KERNELS | token_kernels.KERNELS
_KERNELS |= convolution_kernels.KERNELS | tensor_kernels.KERNELS | {"logsoftmax": _rows}
_KERNELS |= speech_kernels.KERNELS | expert_kernels.KERNELS


def _overlap(some, others):
    return any(np.may_share_memory(a, b) for a in some for b in others)


def run(find, launches, *, dependent):
    """Execute bound launches. `find` gives the bytes at an address."""
    just_written = []
    for kernel, params in launches:
        call = Call(find, kernel, params)
        just_written = [] if call.serial else just_written
        with np.errstate(all="ignore"):
            family = call.name if call.name in _KERNELS else call.name.partition("_")[0]
            _KERNELS["banded" if "project_int" in kernel else family](call)
        assert not _overlap(call.writes, call.reads + call.early_reads), f"{kernel} overwrites its own input"
        assert not _overlap(just_written, call.early_reads), f"{kernel} reads too early what another is writing"
        just_written = call.writes + (just_written if call.early else []) if dependent else []
