"""The launches for a mixture of experts give the right answer."""

import numpy as np
import pytest
from hypothesis import given, settings

from tests.cuda import experts
from tests.foreign.test_mixtures import logits, quantized_stacks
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


def test_another_programs_integer_experts_in_16_bits(backend, tmp_path):
    path, wanted = quantized_stacks(("Q4_0", "Q4_0", "Q5_1"), tmp_path)
    assert np.median(abs(logits(path, "cuda", "float16") - wanted).max(1)) < 2**-6  # a near tie may change an expert
