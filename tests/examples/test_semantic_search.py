"""The semantic search finds the right passage with the real model."""

import pytest

from tests.examples.running import run

pytestmark = pytest.mark.hub


def search(device, *arguments):
    heading, *answers = run("semantic_search.py", *arguments, hide_gpu=device == "cpu").split("\n\n")
    assert f" on {device}" in heading
    return [answer.splitlines()[1] for answer in answers]


def test_the_sample_questions(device):
    bread, laptop, cold = search(device)
    assert "loaf" in bread
    assert "battery" in laptop
    assert "hibernate" in cold


def test_a_question_of_ones_own():
    (best,) = search("cpu", "my bike has a flat tyre")
    assert "puncture" in best
