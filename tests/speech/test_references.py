"""openai/whisper-tiny against the stored answers of transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn

pytestmark = pytest.mark.hub
pytest.importorskip("av")

FOLDER = Path(__file__).parents[1] / "data" / "references"
CASES = json.loads((FOLDER / "openai--whisper-tiny.json").read_text("utf-8"))["cases"]


@pytest.fixture(scope="module")
def whisper(device):
    return wn.load("openai/whisper-tiny", device)


def test_texts_and_languages(whisper):
    found = whisper.transcribe([FOLDER / case["audio"] for case in CASES])
    assert [(each.text, each.language) for each in found] == [(case["text"], case["language"]) for case in CASES]
    assert [each.duration for each in found] == pytest.approx([case["seconds"] for case in CASES], abs=0.01)
    assert [segment.text.count(".") for segment in found[-1].segments] == [1] * 11


def test_noise_gives_no_text(whisper):
    assert whisper.transcribe(np.random.default_rng(0).normal(0, 0.003, 80000)).text == ""
