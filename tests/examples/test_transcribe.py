"""The transcription example finds a word in a real recording."""

import pytest

from tests.examples.running import ROOT, run

pytest.importorskip("av")


@pytest.mark.hub
def test_it_shows_the_phrase_with_its_time():
    story = ROOT / "tests/data/references/story_long.flac"
    heading, phrase, total = run("transcribe.py", story, "--find", "Garden").splitlines()
    assert (heading, total[:13]) == (f"{story} (en)", "40 s of audio")
    assert phrase.strip() in {f"0:{second}  We sit in the garden and talk about the future." for second in (24, 25)}
