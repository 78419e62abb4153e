"""Gated DeltaNet and attention's output gate agree with their float64 formulas."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import delta_cases as cases
from warpnet.core.dtypes import FLOATS

CHECKS = {
    "gated_delta": (cases.check_gated_delta, cases.GATED_DELTA),
    "delta_steps": (cases.check_delta_steps, cases.DELTA_STEPS),
    "gates": (cases.check_gates, cases.GATES),
}


@pytest.mark.parametrize("op", CHECKS)
@settings(max_examples=settings.default.max_examples // 2, report_multiple_bugs=False)
@given(dtype=st.sampled_from(FLOATS), data=st.data())
def test_op_matches_its_formula(device, op, dtype, data):
    check, strategy = CHECKS[op]
    check(device, dtype, **data.draw(strategy))


@pytest.mark.parametrize("dtype", FLOATS)
def test_heads_of_the_released_models(device, dtype):
    cases.check_gated_delta(device, dtype, [300, 5, 70], (4, 2, 128, 128, 4), padding=9, spare=1, alike=True)
    cases.check_delta_steps(device, dtype, (4, 2, 128, 128, 4), 62, 75, drafts=2, accepted=1)
