"""The semantic search finds the right passage with the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[2]


def search(device, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, ROOT / "examples/semantic_search.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    heading, *answers = done.stdout.split("\n\n")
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
