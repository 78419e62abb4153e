"""Quantised matrices stay packed through a step, and loading holds little beside its result."""

import gc
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.cuda import forcing, quantized
from tests.models import tiny
from tests.ops.decoder_cases import check_project
from tests.ops.foreign_cases import KINDS
from tuning import sweep_decode, sweep_quantized
from tuning.synthetic_network import SHAPES, Shape
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES, HOPPER_SHARED_BYTES, PORTABLE_SHARED_BYTES
from warpnet.backends.cuda.ops.linear import banded, tiled_gemm
from warpnet.backends.cuda.ops.linear.banded import choose_quantized, layout
from warpnet.backends.cuda.ops.linear.project import Projection
from warpnet.backends.cuda.ops.linear.tiled_gemm import choose_tiled
from warpnet.core.operands import Heads
from warpnet.formats import FORMATS
from warpnet.formats.grouped import Grouped
from warpnet.formats.tiled import Tiled
from warpnet.quantize import calibration

# The last is the widest layout that there is.
_FORMS = (
    FORMATS["int4"],
    FORMATS["int8"],
    Tiled.of(Grouped.holding([KINDS[name] for name in ("Q4_K", "Q6_K", "Q8_0")]), 256),
)


@settings(max_examples=300)
@given(
    st.integers(1, 16),
    st.integers(1, 12_000),
    st.integers(1, 900),
    st.sampled_from([4, 8]),
    st.booleans(),
    st.booleans(),
)
def test_every_projection_has_a_plan_that_fits(m, bands, tiles, bits, gated, hopper):
    problem = Projection(m, 16 * bands, 64 * tiles, gated, format=FORMATS[f"int{bits}"])
    plan = choose_quantized(problem, forcing.H100._replace(hopper=hopper))
    assert layout(problem, plan).bytes <= (2 * HALF_SHARED_BYTES if hopper else 99 * 1024)
    assert plan.blocks <= 132 or layout(problem, plan).bytes <= HALF_SHARED_BYTES
    assert 0 < plan.blocks <= min(bands, 2 * 132) and plan.chunk % 512 == 0
    assert 0 < plan.tile_columns << gated <= (256 // m if plan.kernel.endswith("resident") else 64)


@settings(max_examples=60)
@given(
    st.integers(1, 5000),
    st.integers(1, 9000),
    st.integers(1, 900),
    st.sampled_from(_FORMS),
    st.booleans(),
    st.booleans(),
)
def test_every_gemm_has_a_plan_that_fits(m, bands, tiles, form, gated, hopper):
    problem = Projection(m, 16 * bands, 256 * -(-tiles // 4), gated, format=form)
    plan = choose_tiled(problem, forcing.H100._replace(hopper=hopper))
    assert plan.shared_bytes <= (HOPPER_SHARED_BYTES if hopper else PORTABLE_SHARED_BYTES)


@pytest.mark.parametrize(("bits", "lengths", "family"), [(4, [70], "project"), (8, [2] * 20, "tiled")])
def test_a_decoding_step_reads_each_weight_once_and_packed(either_backend, bits, lengths, family):
    quantized.check_steps(bits, lengths)
    families = [kernel.split(".")[0].split("_")[0] for kernel, _ in either_backend.gpu.graphs[-1]]
    assert families.count(family) == 9 and families.count("unpack") == 1  # which looks up the tokens


def test_only_a_large_head_stays_packed_for_a_long_prompt(backend, monkeypatch):
    monkeypatch.setattr(banded, "_MOST_PACKED_ROWS", 50)
    monkeypatch.setattr(banded, "_MOST_DEQUANTIZED_HEAD_WEIGHTS", 1000)
    for n, packed in (20, True), (15, False):
        with mock.patch.object(tiled_gemm, "emit_tiled", wraps=tiled_gemm.emit_tiled) as emit:
            check_project("cuda", "bfloat16", 70, n, 64, "rms", "float32", bits=8)
        assert emit.called == packed


@pytest.mark.parametrize("name", ["decoders/gpt2-awkward", "decoders/qwen3"])
def test_loading_keeps_only_the_result_and_a_save_opens_anywhere(backend, name, tmp_path, monkeypatch):
    """Without the collector, a cycle would keep calibration's cache or its hidden states."""
    monkeypatch.setattr(calibration, "_GENERATED_SEQUENCES", 1)
    gc.disable()
    try:
        model = wn.load(tiny.FOLDER / name, "cuda", "float16", "int4")
        held = backend.gpu.used
    finally:
        gc.enable()
    model.save(tmp_path)
    logits = model.forward([3, 4, 5]).numpy()
    del model
    gc.collect()
    again = wn.load(tmp_path, "cuda", "float16")
    assert backend.gpu.used == held
    np.testing.assert_array_equal(again.forward([3, 4, 5]).numpy(), logits)
    np.testing.assert_allclose(
        wn.load(tmp_path, "cpu", "float16").forward([3, 4, 5]).numpy(), logits, atol=20 * 2.0**-11
    )


def test_the_sweep_times_every_format(backend, monkeypatch, tmp_path):
    monkeypatch.setitem(SHAPES, "tiny", Shape(1, 64, 64, Heads(2, 1, 32), 100))
    monkeypatch.setattr(sweep_decode, "SECONDS", 0)
    monkeypatch.setattr(sweep_quantized, "_BATCHES", (1, 16, 17))
    monkeypatch.setattr(sweep_quantized, "_OTHER_BATCHES", (2,))
    monkeypatch.setattr(sweep_quantized, "SHORT", 9)
    monkeypatch.setattr(sweep_quantized, "PROMPT", 70)
    sweep_quantized.main(["tiny", "--output", str(tmp_path / "times.json")])
    labels = {label for label, *_ in json.loads((tmp_path / "times.json").read_text())}
    assert {"bf16 1 x 9", "int8 16 x 9", "int4 1 x 70 prefill"} <= labels
