"""The ops on quantised matrices agree with the documented format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.ops import decoder_cases
from tests.ops import quantized_cases as cases
from warpnet.core.dtypes import FLOATS
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear, Quantize
from warpnet.formats import FORMATS, INT4, INT8

CHECKS = {
    "project": (decoder_cases.check_project, st.builds(dict, decoder_cases.PROJECT, bits=cases.BITS)),
    "lookup": (cases.check_lookup, cases.LOOKUP),
    "quantize": (cases.check_quantize, cases.QUANTIZE),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", CHECKS)
@settings(report_multiple_bugs=False)
@given(data=st.data())
def test_op_matches_the_format(device, op, dtype, data):
    check, strategy = CHECKS[op]
    check(device, dtype, **data.draw(strategy))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_matrix_of_many_blocks(device, bits):
    cases.check_quantize(device, "bfloat16", bits, 150, 1100)
    cases.check_lookup(device, "bfloat16", bits, 150, 1100, 30)
    decoder_cases.check_project(device, "bfloat16", 2, 150, 1100, "rms", "gated", "silu", bits=bits)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_that_is_not_finite_spoils_its_row_alone(device, bits, bad):
    weight, ones = np.random.default_rng(0).normal(size=(16, 128)), wn.tensor(np.ones((1, 128)), device=device)
    weight[3, 70] = bad
    data = Quantize(
        wn.tensor(weight, device=device), FORMATS[f"int{bits}"], ones.reshape(128) if bits == 4 else None
    ).run()
    result = Linear(ones, Quantized(data, (16, 128), FORMATS[f"int{bits}"], "float32")).run().numpy()[0]
    assert np.flatnonzero(~np.isfinite(result)).tolist() == [3]


def test_data_of_another_shape_is_refused():
    x = wn.tensor(np.ones((16, 64)))
    with pytest.raises(wn.InputError, match=r"data of weight must have shape \(1, 576\), got \(1, 1088\)"):
        Linear(x, Quantized(Quantize(x, INT8).run(), x.shape, INT4, "float32")).run()
    with pytest.raises(wn.InputError, match="int4 takes an importance"):
        Quantize(x, INT4).run()
