"""What the kernels that fit int4 and int8 do, and the projection of a few rows by any matrix of integer codes."""

from tests.emulated import tiled_kernels
from tests.emulated.decoder_kernels import check_layout, finish_projection, normalised
from tests.emulated.fp8_kernels import fp8
from warpnet.backends.cuda.interface.tiles import CODECS
from warpnet.formats import FORMATS


def quantize(p):
    form = FORMATS[p.name.partition("_")[2]]
    importance = p.view(p.importance, (p.columns,), "float32") if form.calibrated else None
    assert p.out % 16 == 0
    p.write(p.out, form.fit(p.view(p.source, (p.rows, p.columns)), importance), "uint8")


def _check_resident(p):
    assert p.layout_x + (p.m - 1) * p.layout_x_pitch + 2 * (p.k + -p.k % 256) <= p.layout_ring
    bands = p.tile_columns // 16 << p.gated
    assert 0 < p.m <= 8 and 0 < bands * p.m <= 16 and 512 + 512 * bands * p.m <= p.layout_x
    assert p.chunk == (1024 if CODECS[p.codec].bits == 8 else 2048) and p.layout_x_pitch >= 2 * p.k
    check_layout(p, p.m * p.layout_x_pitch, tiled_kernels.band_bytes(p, min(p.chunk, p.k + -p.k % 256) // 64))


def banded(p):
    if p.name.endswith("resident"):
        _check_resident(p)
        x = normalised(p, 8, p.m) if p.norm else p.read(p.x, p.m, p.k)
        y = x @ tiled_kernels.values(p, p.weight, p.n << p.gated, p.k, p.constant_reads).T
        return finish_projection(p, y + p.read(p.bias, p.n << p.gated, absent=0))
    size, rows = int(p.name.rpartition("_")[2]), p.n << p.gated
    bands, own = p.tile_columns // 16 << p.gated, ("int4", "int8", "integers")[min(p.codec, 2)]
    assert p.name.split("_")[1] == own and 0 < bands <= (2 if own == "integers" else 4)
    assert 0 < p.blocks <= -(-p.n // 16) and 0 < p.stages <= 16
    assert p.k % 64 == p.chunk % 512 == p.tile_columns % 16 == p.x % 16 == p.gated * p.n % 16 == 0 < p.chunk
    x_row = 1024 * (6 if size == 8 else 3)
    assert p.layout_weight_pitch >= tiled_kernels.band_bytes(p, p.chunk // 64)
    check_layout(p, p.m * x_row, bands * p.layout_weight_pitch)
    assert not p.norm and p.m <= size
    assert not (p.activation or p.gated) if p.fp32_out else not p.residual
    tiled_kernels.look_ahead(p)
    y = p.read(p.x, p.m, p.k) @ tiled_kernels.values(p, p.weight, rows, p.k, p.constant_reads).T
    finish_projection(p, y + p.read(p.bias, rows, absent=0))


KERNELS = {function.__name__: function for function in (quantize, fp8, banded)} | tiled_kernels.KERNELS
