"""The speech ops, and a whole tiny Whisper, on the emulated GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.speech import cases
from warpnet.core import dtypes


@pytest.mark.parametrize("op", cases.CHECKS)
@settings(max_examples=10)
@given(dtype=st.sampled_from(dtypes.FLOATS), data=st.data())
def test_launches_compute_the_op(backend, op, dtype, data):
    check, strategy = cases.CHECKS[op]
    check("cuda", dtype, **data.draw(strategy))
