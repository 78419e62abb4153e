"""The decoder's ops refuse operands that a kernel would misread, and host memory is reserved before it is taken."""

from dataclasses import replace

import numpy as np
import pytest

import warpnet as wn
from tests.ops.inputs import Inputs
from tests.ops.steps import Step
from warpnet.backends.numpy import CpuBackend, memory
from warpnet.core.operands import Heads, Norm, Rotation, Scores, Sequences
from warpnet.core.ops import Attention, Embed, Feed, Linear, Sample
from warpnet.core.paging import PagedKV


def z(*shape, dtype="float16"):
    return wn.tensor(np.zeros(shape), dtype, "cpu")


STEP = Step(Inputs("cpu", "float16"), [(0, 1), (3, 1)])
HISTORY, PARAMETERS = STEP.history(), STEP.parameters()
TABLE = HISTORY.table
IDS, STREAM = z(2, dtype="int32"), z(2, 8, dtype="float32")
ROTATION = Rotation(IDS, z(9, 8, dtype="float32"))
PROJECT = Linear(z(2, 8), z(8, 8))
LAYER = PagedKV(z(4, 3, 2, 64, 8), 2, TABLE)
ATTEND = Attention((z(2, 32),), Heads(2, 1, 8), TABLE.sequences, Scores(causal=True), ROTATION, LAYER)

REFUSALS = {
    "weight has dtype float16": replace(PROJECT, x=STREAM),
    "x has dtype float16": replace(PROJECT, pre_norm=Norm("rms", 0.1)),
    r"weight must be \(out, 9\)": replace(PROJECT, x=z(2, 9)),
    "even number of rows": replace(PROJECT, weight=z(7, 8), gated=True),
    "plain float32 sums": replace(PROJECT, activation="silu", dtype="float32"),
    "residual has dtype float32": replace(PROJECT, residual=STREAM),
    "layer or rms": replace(PROJECT, x=STREAM, pre_norm=Norm("l2", 0.1)),
    "without a norm": Embed(((z(5, 8), IDS),), Norm("rms", 0.1), "float32"),
    "layer 3 is outside": replace(ATTEND, cache=replace(LAYER, layer=3)),
    "the cache must have shape": replace(ATTEND, heads=Heads(6, 1, 4), rotation=None),
    "the cache has dtype float16": replace(ATTEND, qkv=(z(2, 32, dtype="bfloat16"),)),
    "even width from 2 to the head size 8": replace(ATTEND, rotation=Rotation(IDS, z(9, 10, dtype="float32"))),
    "norm of a head must be rms": replace(ATTEND, rotation=replace(ROTATION, key_norm=Norm("layer", 0.1, z(8)))),
    "window must be a positive": replace(ATTEND, scores=Scores(causal=True, window=0)),
    "a cache needs a causal mask": replace(ATTEND, scores=Scores()),
    "2 decodes needs equally many rows": Feed(HISTORY, 3),
    "lengths must have shape": Feed(replace(HISTORY, table=replace(TABLE, sequences=Sequences(1))), 2),
    "parameters must have shape": Sample(STREAM, HISTORY, IDS),
    r"masks must have shape \(2, 1\)": Sample(STREAM, HISTORY, PARAMETERS, masks=IDS),
    "logits has dtype float16": Sample(z(2, 8), HISTORY, PARAMETERS),
}


@pytest.mark.parametrize(("message", "op"), REFUSALS.items(), ids=REFUSALS)
def test_refusal_names_the_fault(message, op):
    with pytest.raises(wn.InputError, match=message):
        op.run()


def test_attention_reads_every_record_and_writes_its_layer_of_the_cache():
    tables = TABLE.lengths, TABLE.first_pages, TABLE.pages
    assert set(ATTEND.reads()) >= {*ATTEND.qkv, LAYER.pool, *tables, IDS, ROTATION.table}
    (written,) = ATTEND.writes()
    assert (written._memory, written._offset) == (LAYER.pool._memory, 2 * 2 * 64 * 8)


def test_a_host_reservation_takes_memory_only_as_it_is_committed(monkeypatch):
    backend = CpuBackend()
    free = backend.free_bytes()
    reservation = backend.reserve((free // 8,), "float32")
    assert backend.free_bytes() > 0.6 * free
    monkeypatch.setattr(memory, "free_memory", lambda: 5000)
    reservation.commit(4000)
    with pytest.raises(wn.OutOfMemoryError, match="6,000 more bytes are needed, and 5,000 are free"):
        reservation.commit(10_000)
    reservation.commit(8000)
    with pytest.raises(wn.OutOfMemoryError, match="cannot reserve"):
        backend.reserve((2**58,), "float32")
