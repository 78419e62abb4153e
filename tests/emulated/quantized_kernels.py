"""What the kernels of csrc/quantized do, from their params alone. A projection is followed lane by lane."""

import numpy as np

from tests.emulated.decoder_kernels import check_layout, finish_projection, normalised
from tests.emulated.fp8_kernels import fp8
from tests.ops import quantized_cases
from warpnet.core.dtypes import NUMPY
from warpnet.formats import FORMATS

_G, _T = np.divmod(np.arange(32), 4)


def _bits(p):
    return int(p.name.split("_")[1][3:])


def _data(p, address, shape, log=None):
    assert address % 16 == 0
    return p.view(address, FORMATS[f"int{_bits(p)}"].data_shape(shape), "uint8", log=log)


def quantize(p):
    if p.name == "quantize_fp8":
        return p.write(p.out, FORMATS["fp8"].fit(p.view(p.source, (p.rows, p.columns)), None), "uint8")
    importance = p.view(p.importance, (p.columns,), "float32") if _bits(p) == 4 else None
    assert p.out % 16 == 0
    p.write(p.out, FORMATS[f"int{_bits(p)}"].fit(p.view(p.source, (p.rows, p.columns)), importance), "uint8")


def dequantize(p):
    shape = p.rows, p.columns
    p.write(p.out, quantized_cases.values(_data(p, p.source, shape), shape, _bits(p), p.dtype))


def lookup(p):
    ids = p.view(p.ids, (p.rows,), "int32")
    shape = int(ids.max()) + 1, p.columns
    assert ids.min() >= 0
    p.write(p.out, quantized_cases.values(_data(p, p.source, shape), shape, _bits(p), p.dtype)[ids], "float32")


def _pair(run, i, header, bits, dtype):
    """`Unpacker`: register `i` of a run's values, with its two halves along a new last axis."""

    def halves(words, kind=dtype):
        return np.ascontiguousarray(words, np.uint32)[..., None].view(NUMPY[kind]).astype(np.float32)

    unit = 0x64006400 if dtype == "float16" else 0x43004300
    if bits == 4:
        raised, base = run[..., 0] >> 4 * i & 0x000F000F | unit, np.uint32([unit | 0x00080008])
    else:
        two = run[..., i // 2] >> 16 * (i % 2)
        spread = two & 0xFF | (two & 0xFF00) << 8
        raised, base = spread & 0x007F007F | unit, ~spread & 0x00800080 | unit
    both = halves(header, "bfloat16").astype(NUMPY[dtype]).astype(np.float32)
    return ((halves(raised) - halves(base)) * both[..., :1] + both[..., 1:]).astype(NUMPY[dtype]).astype(np.float64)


def _mma(a, b):
    """PTX's m16n8k16, summed over tiles: registers `[band, tile, lane, half]` and `[tile, lane, half]` to four sums."""
    left, right = np.zeros((*a[0].shape[:2], 16, 16)), np.zeros((len(b[0]), 16, 8))
    for half in (0, 1):
        for index, register in enumerate(a):
            left[..., _G + 8 * (index % 2), 2 * _T + half + 8 * (index // 2)] = register[..., half]
        for index, register in enumerate(b):
            right[:, 2 * _T + half + 8 * index, _G] = register[..., half]
    product = np.tensordot(left, right, ((1, 3), (0, 1)))
    return np.stack([product[:, _G + 8 * (index // 2), 2 * _T + index % 2] for index in range(4)])


def _sums(x, data, bits, dtype):
    """`multiply` and `Finisher::finish`, for up to eight rows of x."""
    bands, tiles, run_words = len(data), x.shape[1] // 64, bits // 4
    groups = np.ascontiguousarray(data).view(np.uint32).reshape(bands, tiles if bits == 4 else 1, -1)
    words = groups[..., 16:].reshape(bands, tiles, run_words, 32, 4).swapaxes(2, 3).reshape(bands, tiles, 32, 4, -1)
    operand = np.pad(x, ((0, 8 - len(x)), (0, 0))).reshape(8, tiles, 2, 4, 4, 2).swapaxes(0, 1)
    sums, out = np.zeros((4, bands, 32)), np.zeros((8, bands, 16))
    for j, i in np.ndindex(2, 2):
        places = [(r, 2 * i + later) for later in (0, 1) for r in (0, 1)]
        a = [_pair(words[..., 2 * j + r, :], index, groups[..., 2 * _G + r], bits, dtype) for r, index in places]
        sums += _mma(a, [operand[:, :, j, :, 2 * i + later][:, _G, _T] for later in (0, 1)])
    for index in range(4):
        out[2 * _T + index % 2, :, 2 * _G + index // 2] = sums[index].T
    return out.reshape(8, -1)[: len(x)]


def banded(p):
    bits, size, rows = _bits(p), int(p.name.rpartition("_")[2]), p.n << p.gated
    bands = p.tile_columns // 16 << p.gated
    assert 0 < p.blocks <= -(-p.n // 16) and 0 < bands <= 4 and 0 < p.stages <= 16
    assert p.k % 64 == p.chunk % 512 == p.tile_columns % 16 == p.x % 16 == p.gated * p.n % 16 == 0 < p.chunk
    x_row = 2 * p.k + 64 if p.norm else 1024 * (6 if size == 8 else 3)
    band_bytes = p.chunk * 2 * bits + max(p.chunk * (bits == 4), 128)
    check_layout(p, p.m * x_row, bands * band_bytes)
    assert ("norm" in p.name) == bool(p.norm) and (p.norm or p.m <= size)
    assert not (p.activation or p.gated) if p.fp32_out else not p.residual
    x = normalised(p, size, p.m) if p.norm else p.read(p.x, p.m, p.k)
    data = _data(p, p.weight, (rows, p.k), p.constant_reads)
    y = np.concatenate([_sums(x[start : start + 8], data, bits, p.dtype) for start in range(0, p.m, 8)])[:, :rows]
    finish_projection(p, y + p.read(p.bias, rows, absent=0))


KERNELS = {function.__name__: function for function in (quantize, dequantize, lookup, fp8, banded)}
