"""The generation example runs on the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[2]


def test_the_conversation_and_the_batch(device):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, ROOT / "examples/generate.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert f" on {device}" in done.stdout.splitlines()[0]
    assert done.stdout.count("prompt tokens were already in the cache") == 2
    assert "The capital of France is Paris.\nThe capital of Japan is Tokyo.\n" in done.stdout
