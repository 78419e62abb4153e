"""What the kernels of csrc/delta do, from their params alone. The arithmetic is the NumPy backend's."""

from types import SimpleNamespace

import numpy as np

from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES
from warpnet.backends.cuda.interface.delta import DELTA_MOST_SHARES, DELTA_SIZE, DELTA_STAGE_BYTES, DELTA_STEP_ROWS
from warpnet.backends.numpy.delta import gated_delta
from warpnet.core.operands import Norm, Sequences
from warpnet.core.recurrence import SLOT_COLUMNS, DeltaHeads, SlotState


def _layer(p, takes, log):
    """The whole op, for the sequences whose count of rows it `takes`. `log` has what is read before the wait."""
    heads = DeltaHeads(p.heads, p.key_heads, p.size, p.key_size, p.taps, p.tiled)
    width = heads.count * heads.size
    x = p.view(p.x, (p.rows, heads.convolved + width), strides=(p.x_pitch, 1))
    b_and_a = p.view(p.gates, (p.rows, 2 * heads.count), strides=(p.gate_pitch, 1))
    op = SimpleNamespace(
        heads=heads,
        sequences=Sequences(1),
        filters=p.view(p.filters, (heads.taps, heads.convolved), "float32", log=p.constant_reads),
        log_rates=p.view(p.log_rates, (heads.count,), "float32"),
        step_bias=p.view(p.step_bias, (heads.count,), "float32"),
        norm=Norm("rms", p.eps, p.view(p.gain, (heads.size,), "float32", log=p.constant_reads)),
        state=None,
    )
    for index, (start, count) in enumerate(p.spans(log)[0]):
        length = p.view(p.lengths + 4 * index, (1,), "int32", log=log) if p.records else [count]
        if count and length[0] and takes(count):
            if p.records:
                slots = p.view(p.slots + 4 * SLOT_COLUMNS * index, (1, SLOT_COLUMNS), "int32", log=log)
                shape, strides = (1, heads.count, p.record_floats), (0, p.record_floats, 1)
                slot_count = max(slots[0, 0], *slots[0, 1::2]) + 1
                pool = p.view(p.records, (slot_count, *shape), "float32", (p.slot_floats, *strides), log=[])
                op.state = SlotState(pool, 0, p.most_drafts, length, slots, p.drafts)
                p.writes.append(pool[slots[0, 0]])
            op.inputs = x[start : start + count], b_and_a[start : start + count]
            p.write(p.out + start * width * x.itemsize, gated_delta(op, np.asarray).reshape(count, width))


def delta(p):
    """The scan does the work of all three chunk kernels."""
    if p.name == "delta_step":
        return _layer(p, lambda rows: rows <= p.most_rows, p.early_reads)
    assert p.size == p.key_size == DELTA_SIZE and p.heads <= DELTA_MOST_SHARES * p.key_heads
    assert p.x % 16 == p.x_pitch % 8 == p.filters % 16 == p.gain % 16 == p.drafts == 0
    p.view(p.queries_and_keys, (p.rows, 2, p.key_heads, DELTA_SIZE))
    p.view(p.mixing, (p.rows, p.heads, 128))
    p.view(p.decays, (p.heads, p.rows, 2), "float32")
    if p.name == "delta_scan":
        assert (
            p.blocks > 0
            and p.warps in (1, 2, 4)
            and p.stages in (2, 4)
            and p.stages * DELTA_STAGE_BYTES <= HOPPER_SHARED_BYTES
        )
        _layer(p, lambda rows: rows > DELTA_STEP_ROWS, p.reads)


def gates(p):
    x = p.read(p.projected, p.rows, 2 * (p.count + p.kv_count), p.size)
    queries, gates, rest = x[:, : 2 * p.count : 2], x[:, 1 : 2 * p.count : 2], x[:, 2 * p.count :]
    p.write(p.out, p.read(p.mixed, *gates.shape) / (1 + np.exp(-gates)) if p.mixed else np.hstack([queries, rest]))


KERNELS = {"delta": delta, "gates": gates}
