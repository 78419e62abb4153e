"""What the FP8 kernels do, in NumPy and from their params alone."""

import re

from tests.emulated.decoder_kernels import check_layout, finish_projection, normalised
from tests.ops import formulas, fp8_cases
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, NormKind
from warpnet.core.dtypes import NUMPY
from warpnet.formats.fp8 import Fp8


def _weight(p, address, shape, group, log=None):
    data = p.view(address, Fp8(group).data_shape(shape), "uint8", log=log)
    assert address % 16 == 0 and p.band_bytes in (0, data.shape[1])
    return fp8_cases.values(data, shape, group)


def _write_narrowed(p, codes_address, scales_address, values):
    codes, scales = fp8_cases.narrow(values)
    p.write(codes_address, codes, "uint8")
    p.write(scales_address, scales, "float32", (1, p.padded_rows))


def _dequantize(p):
    p.write(p.out, _weight(p, p.source, (p.rows, p.columns), p.group))


def _rows(p):
    assert p.row_threads in (32, 64, 128, 256) and p.k % 8 == 0 and p.m <= p.padded_rows
    assert not any(address % 16 for address in (p.x, p.gain, p.shift, p.out))
    x = p.read(p.x, p.m, p.k, dtype="float32" if p.fp32_x else None)
    if p.norm:
        assert p.k <= 8 * int(p.name.rpartition("_")[2]) * p.row_threads
        gain, shift = (p.read(address, p.k, log=p.constant_reads) for address in (p.gain, p.shift))
        x = formulas.norm(x, NormKind(p.norm).name, p.eps, gain, shift).values.astype(NUMPY[p.dtype])
        if p.out:
            p.write(p.out, x)
    _write_narrowed(p, p.codes, p.scales, x)


def _project(p):
    vectors, rows, bands = int(p.name.split("_")[2]), p.n << p.gated, p.tile_columns // 16 << p.gated
    assert 0 < p.blocks <= -(-p.n // 16) and 0 < bands <= 2 and 0 < p.stages <= 16 and p.m <= 8
    assert p.k % 8 == p.chunk % 128 == p.x % 16 == p.gated * p.n % 16 == 0 and (p.chunk % 1024 == 0 or p.chunk >= p.k)
    check_layout(
        p, p.m * (p.layout_x_pitch if p.norm else 2176 * (4 if p.m <= 3 else 2)), bands * p.layout_weight_pitch
    )
    assert bool(vectors) == bool(p.norm) and (p.fp32_out or not p.residual)
    x = normalised(p, vectors, p.m) if p.norm else p.read(p.x, p.m, p.k)
    weight = _weight(p, p.weight, (rows, p.k), 128 * p.name.endswith("block"), p.constant_reads)
    finish_projection(p, x @ weight.T + p.read(p.bias, rows, absent=0))


def _gemm(p):
    kind, height, width = re.fullmatch(r"fp8_gemm(_gated|_fp32)?_(\d+)x(\d+)", p.name).groups()
    gated, slices, result = kind == "_gated", -(-p.k // 128), "float32" if kind == "_fp32" else p.dtype
    clusters = -(-p.m // (int(height) * p.pair)) * -(-p.n // (int(width) >> gated))
    assert p.blocks == clusters * p.pair * p.split if p.split > 1 else 0 < p.blocks <= clusters * p.pair
    assert p.n % (8 << gated) == 0 and not any(address % 16 for address in (p.x, p.bias, p.residual, p.out))
    assert (p.m - 1) // int(height) * int(height) + p.layout_x_rows <= p.padded_rows
    assert p.stages * p.layout_stage_bytes <= p.layout_outputs and p.layout_bytes <= HOPPER_SHARED_BYTES
    codes = p.view(p.x, (p.padded_rows, 128 * slices), "uint8")[: p.m]
    x = fp8_cases.widen(codes, p.view(p.x_scales, (slices, p.padded_rows), "float32").T[: p.m])[:, : p.k]
    y = x @ _weight(p, p.weight, (p.n << gated, p.k), 128 * p.block_scaled, p.constant_reads).T
    y += p.read(p.bias, p.n << gated, absent=0, log=p.constant_reads)
    y = p.activated(y[:, : p.n]) * (y[:, p.n :] if gated else 1) + p.read(p.residual, p.m, p.n, dtype=result, absent=0)
    _write_narrowed(p, p.out, p.out_scales, y) if p.out_scales else p.write(p.out, y, result)


def fp8(p):
    {"dequantize": _dequantize, "rows": _rows, "project": _project, "gemm": _gemm}[p.name.split("_")[1]](p)
