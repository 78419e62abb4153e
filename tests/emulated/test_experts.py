"""The launches for a mixture of experts give the right answer."""

import pytest
from hypothesis import given, settings

from tests.cuda import experts
from tests.ops import expert_cases
from warpnet.core.dtypes import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@settings(report_multiple_bugs=False, max_examples=15)
@given(case=expert_cases.EXPERTS)
def test_experts_match_the_formula(either_backend, dtype, case):
    expert_cases.check_experts("cuda", dtype, **case)


@pytest.mark.parametrize("kind", experts.KINDS)
def test_every_kind_of_plan(backend, kind):
    experts.check_kind(kind, experts.forms_of(kind)[-1], "bfloat16")
