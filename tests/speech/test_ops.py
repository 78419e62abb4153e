"""The speech ops on each device, against float64 formulas."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.speech import cases
from warpnet.core import dtypes


@pytest.mark.parametrize("op", cases.CHECKS)
@given(dtype=st.sampled_from(dtypes.FLOATS), data=st.data())
def test_an_op_equals_its_formula(device, op, dtype, data):
    check, strategy = cases.CHECKS[op]
    check(device, dtype, **data.draw(strategy))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_the_sizes_of_the_largest_model(dtype):
    cases.check_log_mel("cuda", dtype, 2, 480_000, 128)
    for sequences in (1, 9, 20):  # one for each size of block
        cases.check_cross_attention("cuda", dtype, [(5, 1)] * sequences, 20, 1500, 64)
    cases.check_transcript_rules("cuda", dtype, cases.REPLIES * 3, 51866)
