"""What the kernels that read any matrix of integer codes do. They know its layout only from their params."""

import numpy as np

from tests.emulated.decoder_kernels import finish_projection
from warpnet.backends.cuda.interface import tiles
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, PORTABLE_SHARED_BYTES, Dtype
from warpnet.core.dtypes import NUMPY


def band_bytes(p, count):
    return count * p.tile_bytes + ((count - 1 >> p.span_shift) + 1) * p.header_bytes


def values(p, address, rows, columns, log=None):
    """The matrix, weight by weight as docs/quantization.md has it."""
    assert address % 16 == 0
    _, bits, factors = tiles.CODECS[p.codec]
    data = p.view(address, (-(-rows // 16), band_bytes(p, -(-columns // 64))), "uint8", log=log)
    row, column = np.ogrid[:rows, :columns]
    band, (g, r), (tile, j, t, c) = (
        row // 16,
        divmod(row % 16, 2),
        (column // 64, column // 32 % 2, column // 8 % 4, column % 8),
    )
    span, lane, byte, nibble = tile >> p.span_shift, 4 * g + t, c // 4 + c % 2 * 2, c // 2 % 2
    word = span * p.header_bytes + (span << p.span_shift) * p.tile_bytes + j * p.half_stride + row % 16 * 4
    steps = (span + 1) * p.header_bytes + tile * p.tile_bytes
    start = steps + p.step_bytes

    def number(at, dtype):
        return data.view(dtype)[band, at // np.dtype(dtype).itemsize].astype(np.float64)

    def rounded(x):
        return x.astype(np.float32).astype(NUMPY[p.dtype]).astype(np.float64)

    if bits == 8:
        code = data[band, start + 512 * j + 16 * lane + 8 * r + c]
    else:
        code = data[band, start + 16 * lane + 8 * j + 4 * r + byte] >> 4 * nibble & 15
    if bits == 5:
        code |= (data[band, start + 512 + 4 * lane + byte] >> 4 * j + 2 * r + nibble & 1) << 4
    if bits == 6:
        code |= (data[band, start + 512 + 128 * j + 4 * lane + byte] >> 4 * r + 2 * nibble & 3) << 4
    floats = NUMPY["bfloat16" if factors.name == "own" else Dtype(p.floats).name]
    scale, offset, zero = number(word + 2 * j * (factors.name == "scales"), floats), 0, 2.0 ** (bits - 1)
    if "zeros" in factors.name:
        zero = number(word + 2 + 64 * (floats.itemsize == 4), np.uint16)
    elif factors.name != "scales":
        offset = number(word + 2, floats)
    if p.step_bytes:
        at = steps + 8 * g + 4 * j + 2 * r + t // 2 * (p.step_bytes - 64)
        scale, offset = scale * number(at + t // 2 * p.step_shift // 8, np.int8), offset * number(at + 1, np.int8)
    if p.dtype == "float32":
        return rounded((code - zero + p.centre) * scale + offset)
    return rounded((code - zero) * rounded(scale) + rounded(offset + p.centre * scale))


def look_ahead(p):
    if p.pieces:
        assert p.first % 16 == p.pitch % 16 == p.bytes % 16 == 0 < p.bytes
        p.view(p.first, (p.pieces, p.bytes), "uint8", (p.pitch, 1), log=[])


def unpack(p):
    if not p.ids:
        return p.write(p.out, values(p, p.source, p.rows, p.columns))
    ids = p.view(p.ids, (p.rows,), "int32")
    assert ids.min() >= 0
    return p.write(p.out, values(p, p.source, int(ids.max()) + 1, p.columns)[ids], "float32")


def reorder(p):
    order = p.view(p.order, (p.columns,), "int32", log=p.constant_reads)
    p.write(p.out, p.read(p.source, p.rows, p.columns)[:, order])


def _mma(p):
    across = -(-p.k // 64)
    assert p.n % 16 == 0 and p.tile_rows <= tiles.MMA_ROWS and p.split <= across and p.band_pitch >= band_bytes(p, 1)
    assert tiles.MMA_STAGES * (128 * p.tile_rows + 8 * p.band_pitch) <= p.shared_bytes <= PORTABLE_SHARED_BYTES
    x, weight = p.read(p.x, p.m, p.k), values(p, p.weight, p.n, p.k)
    parts = [slice(part * across // p.split * 64, (part + 1) * across // p.split * 64) for part in range(p.split)]
    p.write(p.out, np.stack([x[:, part] @ weight[:, part].T for part in parts]), "float32")


def tiled(p):
    assert p.x % 16 == p.k % 8 == p.tile_rows % 16 == p.gated * p.n % 16 == p.band_pitch % 16 == 0
    if p.name == "tiled_mma":
        return _mma(p)
    kernel, rows = next(each for each in tiles.TILED_GEMMS if each.kernel == p.name), p.n << p.gated
    count = -(-p.m // p.tile_rows) * -(-rows // (64 * p.groups))
    assert kernel.rows - 64 < p.tile_rows <= kernel.rows and 0 < p.groups <= kernel.groups and p.chunk in (1, 2, 4, 8)
    assert 0 < p.workers <= count and (p.split == 1 or p.workers == count) and p.split <= -(-p.k // (64 * p.chunk))
    assert 1 < p.x_stages <= 16 and 0 < p.weight_stages <= 16 and p.band_pitch >= band_bytes(p, p.chunk)
    rings = 1024 + p.x_stages * 128 * p.tile_rows + p.weight_stages * 4 * p.groups * p.band_pitch
    staged = p.groups * tiles.STAGED_PITCH * (p.tile_rows + -p.tile_rows % 32 if p.split > 1 else 32)
    assert p.staging >= (1024 if p.workers == count else rings)
    assert max(rings, p.staging + staged) <= p.shared_bytes <= HOPPER_SHARED_BYTES
    look_ahead(p)
    weight = values(p, p.weight, rows, p.k, p.constant_reads)
    return finish_projection(p, p.read(p.x, p.m, p.k) @ weight.T + p.read(p.bias, rows, absent=0))


def finish_sums(p):
    rows = p.n << p.gated
    sums = p.read(p.x, p.split, p.m, rows + -rows % 16, dtype="float32").sum(0)
    finish_projection(p, sums[:, :rows] + p.read(p.bias, rows, absent=0))


KERNELS = {function.__name__: function for function in (unpack, reorder, tiled, finish_sums)}
