"""The speech ops, and a whole tiny Whisper, on the emulated GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.speech import cases, checks, tiny
from warpnet.core import dtypes


@pytest.mark.parametrize("op", cases.CHECKS)
@settings(max_examples=10)
@given(dtype=st.sampled_from(dtypes.FLOATS), data=st.data())
def test_launches_compute_the_op(backend, op, dtype, data):
    check, strategy = cases.CHECKS[op]
    check("cuda", dtype, **data.draw(strategy))


def test_a_tiny_model_scores_as_transformers_does(either_backend, tmp_path):
    checks.check_scores(tiny.write("whisper", tmp_path / "whisper"), "cuda", "float16")


def test_a_tiny_model_writes_what_transformers_does(backend, tmp_path):
    checks.check_calls(tiny.write("whisper-awkward", tmp_path / "whisper-awkward"), "cuda")
