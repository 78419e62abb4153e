"""openai/whisper-tiny against the stored answers of transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn
from warpnet.tasks.media.audio import Audio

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


def spoken(name):
    return np.concatenate(list(Audio(FOLDER / name, 0).blocks()))


@pytest.mark.parametrize("sequential", [True, False])
def test_hiss_before_speech_gives_neither_words_nor_the_language(whisper, sequential):
    hiss = np.random.default_rng(0).normal(0, 0.003, 31 * 16000)
    found = whisper.transcribe(np.concatenate([hiss, spoken("spanish_22k.flac")]), sequential=sequential)
    assert found.language == "es" and found.text.startswith("Buenos días")


def test_speech_under_a_louder_hum_is_heard(whisper):
    speech = spoken("weather_16k.flac")
    hum = 0.7 * np.sin(2 * np.pi * 50 * np.arange(len(speech)) / 16000)
    assert whisper.transcribe(speech / 3 + hum).text == CASES[0]["text"]
