"""What the kernels of csrc/experts and csrc/hopper/experts.cu do, in NumPy and from their params alone."""

import numpy as np

from tests.emulated import tiled_kernels
from tests.emulated.decoder_kernels import normalised
from tests.ops import expert_cases
from warpnet.backends.cuda.interface import experts as limits
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES
from warpnet.backends.cuda.interface.tiles import WHOLE_BAND_SHIFT
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import LIVE_COUNT, STARTS
from warpnet.formats.fp8 import Fp8
from warpnet.formats.mxfp4 import MXFP4


def _format(p, reader):
    if reader == "fp8":
        return Fp8(0 if p.span_shift == WHOLE_BAND_SHIFT else 64 << p.span_shift)
    return MXFP4


def _router(p):
    assert p.k % 8 == p.weight % 16 == 0 and p.row_threads == 256
    x = normalised(p, limits.ROUTER_MAX_WIDTH // 1024, 1)
    weight, bias = p.read(p.weight, p.n, p.k, log=p.constant_reads), p.read(p.bias, p.n, absent=0, log=p.constant_reads)
    p.write(p.out, x @ weight.T + bias, "float32")
    p.write(p.normed, x)


def _logits(p, rows, log=None):
    return p.read(p.logits, rows, p.experts + p.gates_shared, dtype="float32", log=log)


def _choose(p, rows, log=None):
    scales = p.read(p.scales, p.experts, dtype="float32")
    return expert_cases.choose(_logits(p, rows, log)[:, : p.experts], p.active, p.renormalize, scales)


def _addends(p, rows, width, log=None):
    shared, residual = (p.read(at, rows, width, dtype="float32", absent=0, log=log) for at in (p.shared, p.residual))
    return residual + (shared / (1 + np.exp(-_logits(p, rows, log)[:, -1:])) if p.gates_shared else shared)


def _route(p):
    if p.chooses:
        ids, shares = _choose(p, p.rows)
        if p.table:
            count = int(p.view(p.table + 4 * LIVE_COUNT, (1,), "int32")[0])
            ids[p.view(p.table + 4 * (STARTS + count), (1,), "int32")[0] :] = -1
        elif p.lengths:
            ids[p.view(p.lengths, (p.rows // p.rows_each,), "int32").repeat(p.rows_each) == 0] = -1
        p.write(p.ids, ids, "int32")
        p.write(p.shares, shares, "float32")
    else:
        ids = p.view(p.ids, (p.rows, p.active), "int32")
    if p.sorts:
        order = np.argsort(ids.ravel(), kind="stable")[(ids < 0).sum() :]
        places, tiles = np.full(ids.size, -1), []
        places[order] = range(len(order))
        for expert, first, count in zip(*np.unique(ids.ravel()[order], True, return_counts=True), strict=True):
            tiles += [(expert, first + at, min(p.tile_rows, count - at), 0) for at in range(0, count, p.tile_rows)]
        assert len(tiles) <= p.tile_count and p.tiles % 16 == 0
        p.write(p.tiles, np.array(tiles + [(0, 0, 0, 0)] * (p.tile_count - len(tiles))), "int32")
        p.write(p.places, places, "int32")
        p.write(p.sources, order // p.active, "int32")


def _mix(p):
    places = p.view(p.places, (p.rows, p.active), "int32", log=p.early_reads)
    shares = p.read(p.shares, p.rows, p.active, 1, dtype="float32", log=p.early_reads)
    results = np.pad(p.read(p.results, places.max() + 1, p.width, dtype="float32"), ((0, 1), (0, 0)))
    p.write(p.out, (results[places] * shares).sum(1) + _addends(p, p.rows, p.width), "float32")


def _expert(p, x, expert, reader):
    rows = p.n << p.gated
    if reader == "plain":
        weight = p.read(p.weight + expert * rows * p.k * NUMPY[p.dtype].itemsize, rows, p.k, log=p.constant_reads)
    elif reader == "integer":
        assert tiled_kernels.band_bytes(p, p.k // 64) == p.band_bytes
        weight = tiled_kernels.values(p, p.weight + expert * rows // 16 * p.band_bytes, rows, p.k, p.constant_reads)
    else:
        bands, band_bytes = _format(p, reader).data_shape((rows, p.k))
        assert band_bytes == p.band_bytes
        data = p.view(p.weight + expert * bands * band_bytes, (bands, band_bytes), "uint8", log=p.constant_reads)
        weight = _format(p, reader).decode(data, p.k, p.dtype)
    bias = p.read(p.bias, p.experts, rows, log=p.constant_reads)
    y = x @ weight.T + (0 if bias is None else bias[expert])
    if not p.gated:
        return y
    gate, up = np.split(y, 2, axis=1)
    return expert_cases.clamped(gate, up, p.limit, p.alpha) if p.limit else p.activated(gate) * up


def _check_schedule(p, kind):
    """Returns the most places in a tile."""
    assert kind == "simt" or p.k % 64 == p.n % 16 == p.x % 16 == p.weight % 16 == 0
    if kind == "gathered":
        assert 0 < p.bands * p.split <= limits.GATHERED_MAX_WARPS and 2 <= p.stages <= limits.GATHERED_MAX_STAGES
        assert p.bands * p.split * p.stages * p.chunk * (p.weight_bytes + p.x_bytes) <= HOPPER_SHARED_BYTES
        assert p.chunk in (1, 2, 4, 8)
        assert p.bands % 2 == 0 if p.gated else p.tiles or p.bands == p.active
    if kind == "wgmma":
        assert p.x_bytes % 4096 == 0 and 1024 + p.stages * (32768 + p.x_bytes) <= HOPPER_SHARED_BYTES
    most = {"grouped": limits.GROUPED_ROWS, "wgmma": limits.HOPPER_GROUPED_ROWS}.get(kind, limits.GATHERED_ROWS)
    return min(most, p.x_bytes // 128)


def _project(p, kind, reader="plain"):
    most, log, result = _check_schedule(p, kind), None if p.gated else p.early_reads, None if p.gated else "float32"
    if not p.tiles:
        (ids,), (shares,) = _choose(p, 1, log)
        x = p.read(p.x, 1, p.k).repeat(p.active, 0) if p.gated else p.read(p.x, p.active, p.k)
        y = np.concatenate([_expert(p, x[slot : slot + 1], int(ids[slot]), reader) for slot in range(p.active)])
        return p.write(p.out, y if p.gated else shares @ y + _addends(p, 1, p.n, log), result)
    for expert, first, count, _ in p.view(p.tiles, (p.tile_count, 4), "int32", log=log).tolist():
        assert count <= most
        if count:
            itemsize = NUMPY[p.dtype].itemsize
            if p.sources:
                x = p.gather(p.x, p.sources + 4 * first, count, p.k)
            else:
                x = p.read(p.x + first * p.k * itemsize, count, p.k)
            p.write(p.out + first * p.n * (itemsize if p.gated else 4), _expert(p, x, expert, reader), result)


def experts(p):
    kind, *reader = p.name.split("_")[1:]
    step = {"router": _router, "route": _route, "mix": _mix}.get(kind)
    return step(p) if step else _project(p, kind, *reader)


def mxfp4(p):
    data = p.view(p.source, MXFP4.data_shape((p.rows, p.columns)), "uint8")
    p.write(p.out, MXFP4.decode(data, p.columns, p.dtype)[: p.rows])


KERNELS = {"experts": experts, "dequantize_mxfp4": mxfp4}
