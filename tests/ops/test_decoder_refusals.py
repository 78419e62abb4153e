"""The decoder's ops refuse operands that a kernel would misread, and host memory is reserved before it is taken."""

from dataclasses import replace

import numpy as np
import pytest

import warpnet as wn
from tests.ops.inputs import Inputs
from tests.ops.steps import Step
from warpnet.backends.cpu import CpuBackend, memory
from warpnet.core.decoder_ops import CachedAttention, Project, Recall, Sample
from warpnet.core.operands import Heads, Norm, Rotation, Sequences
from warpnet.core.ops import Embed


def z(*shape, dtype="float16"):
    return wn.tensor(np.zeros(shape), dtype, "cpu")


CACHE, HISTORIES = Step(Inputs("cpu", "float16"), [(0, 1), (3, 1)]).operands(np.zeros((4, 3, 2, 64, 8)))
IDS, STREAM = z(2, dtype="int32"), z(2, 8, dtype="float32")
ROTATION = Rotation(IDS, z(9, 8, dtype="float32"))
PROJECT = Project(z(2, 8), z(8, 8))
ATTEND = CachedAttention(z(2, 32), Heads(2, 1, 8), CACHE, 2, HISTORIES, ROTATION)

REFUSALS = {
    "x has dtype float32": replace(PROJECT, x=STREAM),
    "x has dtype float16": replace(PROJECT, norm=Norm("rms", 0.1)),
    "matrices of one width": replace(PROJECT, x=z(2, 9)),
    "even number of rows": replace(PROJECT, weight=z(7, 8), gated=True),
    "plain float32 sums": replace(PROJECT, activation="silu", dtype="float32"),
    "residual needs a float32 result": replace(PROJECT, residual=STREAM),
    "layer or rms": replace(PROJECT, x=STREAM, norm=Norm("l2", 0.1)),
    "without a norm": Embed(((z(5, 8), IDS),), Norm("rms", 0.1), "float32"),
    "layer 3 is outside": replace(ATTEND, layer=3),
    "the cache must have shape": replace(ATTEND, heads=Heads(6, 1, 4), rotation=None),
    "the cache has dtype float16": replace(ATTEND, qkv=z(2, 32, dtype="bfloat16")),
    "even width from 2 to the head size 8": replace(ATTEND, rotation=Rotation(IDS, z(9, 10, dtype="float32"))),
    "norm of a head must be rms": replace(ATTEND, rotation=replace(ROTATION, key_norm=Norm("layer", 0.1, z(8)))),
    "window must be a positive": replace(ATTEND, window=0),
    "2 sequences needs as many rows": Recall(z(3, dtype="int32"), CACHE, HISTORIES),
    "table of sequences": Recall(IDS, CACHE, replace(HISTORIES, sequences=Sequences(2))),
    "logits must have shape": Sample(z(3, 8, dtype="float32"), CACHE, HISTORIES),
    "logits has dtype float16": Sample(z(2, 8), CACHE, HISTORIES),
}


@pytest.mark.parametrize(("message", "op"), REFUSALS.items(), ids=REFUSALS)
def test_refusal_names_the_fault(message, op):
    with pytest.raises(wn.InputError, match=message):
        op.run()


def test_inputs_include_the_cache_and_every_record():
    sequences = HISTORIES.sequences
    held = (ATTEND.qkv, *vars(CACHE).values(), sequences.table, HISTORIES.rows, HISTORIES.pages, IDS, ROTATION.table)
    assert set(ATTEND.inputs()) == set(held)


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
