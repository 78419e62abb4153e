"""Output files are whole or absent, and hold exactly the numbers given."""

import io
import json

import numpy as np
import pytest

import warpnet as wn
from warpnet.cli.outputs import NpyWriter, json_line, open_output, vector_line


def test_a_failure_leaves_the_previous_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt), open_output(str(path)) as file:
        file.write(b"partial")
        file.flush()
        assert path.read_bytes() == b"previous"
        raise KeyboardInterrupt
    assert path.read_bytes() == b"previous"
    assert list(tmp_path.iterdir()) == [path]


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    target, link = tmp_path / "target.jsonl", tmp_path / "link.jsonl"
    target.write_bytes(b"previous")
    target.chmod(0o600)
    link.symlink_to(target)
    with open_output(str(link)) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize(("name", "message"), [("missing/out.npy", "there is no folder"), (".", "not a regular file")])
def test_unwritable_names_are_refused_at_once(tmp_path, name, message):
    with pytest.raises(wn.InputError, match=message), open_output(str(tmp_path / name)):
        pytest.fail("opened")


@pytest.mark.parametrize("sizes", [[], [1], [9, 1, 0, 99_990, 5]])
def test_a_grown_npy_file_equals_a_saved_one(sizes):
    chunks = [np.random.default_rng(size).normal(size=(size, 3)).astype(np.float32) for size in [0, *sizes]]
    grown, saved = io.BytesIO(), io.BytesIO()
    writer = NpyWriter(grown, 3)
    for chunk in chunks:
        writer.append(chunk)
    np.save(saved, np.concatenate(chunks))
    assert grown.getvalue() == saved.getvalue()


def test_json_gives_every_float32_back():
    vector = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    vector = vector[np.isfinite(vector)]
    row = json.loads(vector_line({"index": 0}, vector))
    np.testing.assert_array_equal(np.float32(row["embedding"]), vector)


def test_any_text_stays_on_one_line():
    fields = {"input": 'é\n\r\x85\u2028\u2029\x1b"\\\ud800'}
    (line,) = json_line(fields).decode().splitlines()
    assert json.loads(line) == fields
