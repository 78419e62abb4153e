"""The generation example runs on the real model."""

import pytest

from tests.examples.running import run

pytestmark = pytest.mark.hub


def test_the_conversation_and_the_batch(device):
    output = run("generate.py", hide_gpu=device == "cpu")
    assert f" on {device}" in output.splitlines()[0]
    assert output.count("prompt tokens were already in the cache") == 2
    assert "The capital of France is Paris.\nThe capital of Japan is Tokyo.\n" in output
