import math

import numpy as np
import pytest

from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET


@pytest.mark.parametrize("fault", [0.0, math.nan, math.inf])
def test_one_wrong_row_among_many_fails_the_check(fault):
    expected = np.random.default_rng(0).standard_normal((100_000, 8), np.float32)
    answer = expected * 1.004
    accuracy.check(WARPNET, answer, expected, accuracy.BFLOAT16)
    answer[77] = fault
    with pytest.raises(accuracy.WrongAnswerError, match="worst row"):
        accuracy.check(WARPNET, answer, expected, accuracy.BFLOAT16)


def test_an_answer_that_only_broadcasts_fails_the_check():
    with pytest.raises(accuracy.WrongAnswerError, match="shape"):
        accuracy.check(WARPNET, np.ones(4), np.ones((2, 4)), accuracy.BFLOAT16)
