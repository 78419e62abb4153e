"""The ops' properties on the kernels that tests/ops does not reach: it runs only the fastest that the processor has."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.ops import (
    cases,
    decoder_cases,
    expert_cases,
    test_decoder_properties,
    test_delta,
    test_properties,
    test_quantized,
)
from warpnet.backends.native import library
from warpnet.core.dtypes import FLOATS, NUMPY
from warpnet.core.operands import ACTIVATIONS

_NATIVE = {
    test_properties: (
        "linear",
        "normalize",
        "embed",
        "attention",
        "packed_attention",
        "rotary",
        "pool",
        "map",
        "convolve",
        "pool_windows",
    ),
    test_decoder_properties: (
        "project",
        "float32_embed",
        "rotation",
        "gather",
        "cached_attention",
        "post_norm",
        "feed",
        "sample",
    ),
    test_delta: ("gated_delta", "delta_steps", "gates"),
    test_quantized: ("project", "lookup"),
}
CHECKS = {f"{tests.__name__[15:]}-{op}": tests.CHECKS[op][:2] for tests, names in _NATIVE.items() for op in names}
CHECKS["experts"] = expert_cases.check_experts, expert_cases.EXPERTS
OTHERS = [*library.variants(), "numpy"][1:]


@pytest.mark.parametrize("op", CHECKS)
@pytest.mark.parametrize("kernels", OTHERS)
@settings(max_examples=settings.default.max_examples // 2, report_multiple_bugs=False)
@given(dtype=st.sampled_from(FLOATS), data=st.data())
def test_op_matches_its_formula(kernels, op, dtype, data):
    check, strategy = CHECKS[op]
    with wn.use_kernels(kernels):
        check("cpu", "float32" if op.endswith(("feed", "sample")) else dtype, **data.draw(strategy))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", FLOATS)
def test_quantised_projections_on_both_sides_of_the_switch_to_panels(variant, dtype, bits):
    for rows in (1, 2, 3, 4, 5, 49):
        decoder_cases.check_project("cpu", dtype, rows, 41, 200, "rms", "gated", "silu", bits=bits)


@pytest.mark.parametrize("size", [26, 256, 512])
def test_attention_with_caps_sinks_and_wide_heads(variant, size):
    spans = [(0, 1), (700, 1), (70, 2), (100, 29)]
    for dtype in ("float32", "bfloat16"):
        decoder_cases.check_cached_attention("cpu", dtype, spans, (4, 2), size, 1.0, cap=5.0, window=300, spare=1)
        decoder_cases.check_cached_attention("cpu", dtype, spans, (2, 1), size, sinks=True, padding=1)


@pytest.mark.parametrize("gated", [False, True])
def test_a_few_rows_meet_weights_that_are_read_in_several_streams(variant, gated):
    for rows, outputs in (1, 16), (2, 100), (4, 9 * 16), (3, 2000):
        cases.check_linear("cpu", "bfloat16", rows, outputs, 601, bias=True, residual=True, gated=gated)


def test_every_count_of_rows_beside_a_panel(variant):
    for rows in range(5, 28):
        cases.check_linear("cpu", "float32", rows, 19, 70, bias=True, residual=True, gated=rows % 2 == 0)


def test_more_rows_than_are_transposed_at_a_time(variant):
    cases.check_linear("cpu", "float32", 1100, 19, 1400, bias=True, residual=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_fused_activation_meets_extremes_as_numpy_does(variant, dtype, activation):
    sizes = np.array([0, 1e-30, 1e-4, 0.249, 0.251, 5, 44.3, 87.5, 88.5, 200, 6e4, 1e30, np.inf, np.nan])
    with np.errstate(over="ignore"):
        x = wn.tensor(np.concatenate([sizes, -sizes]).astype(NUMPY[dtype])[:, None], device="cpu")
    one = wn.tensor([[1.0]], dtype, "cpu")
    found = wn.ops.linear(x, one, activation=activation).numpy().astype(np.float32)
    with wn.use_kernels("numpy"):
        expected = wn.ops.linear(x, one, activation=activation).numpy().astype(np.float32)
    np.testing.assert_allclose(found, expected, rtol=1e-6 if dtype == "float32" else 2**-7, atol=3e-7)
