"""`transcribe` gives the library's results, and loses nothing when it fails."""

import io
import json

import pytest

import warpnet as wn
from tests.speech import files, tiny
from warpnet.cli import main

pytest.importorskip("av")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wn.load(tiny.write("whisper", tmp_path_factory.mktemp("speech")), "cpu")


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """Gives the exit status, the output and the messages, in a folder that has two recordings."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.wav", "señal b.wav")):
        (tmp_path / name).write_bytes(files.wav(tiny.sound(1.5 + 2 * seed, seed)))

    def run(*arguments):
        try:
            status = main(["transcribe", *arguments, "-m", model.name, "--device", "cpu"])
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run


def test_text_has_a_line_for_each_file(run, model, tmp_path, monkeypatch):
    expected = model.transcribe(["a.wav", "señal b.wav"], language="ja", translate=True, prompt="Ana")
    options = "--language=ja", "--translate", "--prompt=Ana"
    assert run("a.wav", *options, "señal b.wav") == (0, f"{expected[0]}\n{expected[1]}\n", "")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "a.wav").read_bytes())))
    assert run("-", *options) == (0, f"{expected[0]}\n", "")


def test_each_format(run, model, tmp_path):
    expected = model.transcribe("a.wav", timestamps=True)
    for name in ("a.srt", "a.VTT", "a.jsonl"):
        assert run("a.wav", "--output", name) == (0, "", "")
    assert (tmp_path / "a.srt").read_text() == expected.to_srt() == run("a.wav", "--format=srt")[1]
    assert (tmp_path / "a.VTT").read_text() == expected.to_vtt()
    segments = [{"start": start, "end": end, "text": text} for start, end, text in expected.segments]
    fields = {"file": "a.wav", "language": expected.language, "duration": 1.5, "text": expected.text}
    assert json.loads((tmp_path / "a.jsonl").read_text()) == fields | {"segments": segments}
    lines = run("a.wav", "--timestamps")[1].splitlines()
    assert [line.partition("] ")[2] for line in lines] == [segment.text for segment in expected.segments]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["a.wav", "empty.mp3", "-o", "old.txt"], 1, "empty.mp3 is empty"),
        (["a.wav", "cut.wav", "-o", "old.txt"], 1, "cut.wav is damaged"),
        (["absent.wav"], 1, "absent.wav does not exist"),
        (["a.wav", "--language=xx", "-o", "old.txt"], 1, "does not know the language 'xx'"),
        (["a.wav", "-o", "a.docx"], 2, "--output must end in .txt"),
        (["a.wav", "a.wav", "-o", "a.srt"], 2, "for one recording"),
        (["old.txt", "-o", "old.txt"], 2, "would overwrite"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_output(run, tmp_path, arguments, status, words):
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "cut.wav").write_bytes((tmp_path / "a.wav").read_bytes()[:9000])
    (tmp_path / "old.txt").write_text("kept")
    found, output, message = run(*arguments)
    assert (found, output, (tmp_path / "old.txt").read_text()) == (status, "", "kept")
    assert words in message and message.count("\n") == 1
