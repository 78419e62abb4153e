"""The tiny checkpoints against transformers."""

import pytest

from tests.speech import checks
from warpnet.core import dtypes


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_log_probabilities_are_those_of_transformers(folder, device, dtype):
    checks.check_scores(folder, device, dtype)


def test_texts_languages_and_segments_are_those_of_transformers(folder, device):
    checks.check_calls(folder, device)
