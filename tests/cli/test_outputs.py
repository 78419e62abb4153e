"""Output files are whole or absent, and hold exactly the numbers given."""

import errno
import io
import json
import os
from itertools import count

import numpy as np
import pytest

import warpnet as wn
from warpnet.cli.outputs import NpyWriter, json_line, open_outputs, vector_line


def test_a_failure_leaves_the_previous_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt), open_outputs(str(path)) as (file,):
        file.write(b"partial")
        file.flush()
        assert path.read_bytes() == b"previous"
        raise KeyboardInterrupt
    assert path.read_bytes() == b"previous"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("existing", [[], ["a.npy"], ["b.jsonl"], ["a.npy", "b.jsonl"]])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_whichever_step_fails_both_files_change_or_neither(tmp_path, monkeypatch, existing, fault):
    def contents():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    def failing_in_turn(function):
        def call(*arguments):
            if next(calls) == failing_call:
                raise fault
            return function(*arguments)

        return call

    for name in existing:
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "fsync", failing_in_turn(os.fsync))
    monkeypatch.setattr(type(tmp_path), "replace", failing_in_turn(type(tmp_path).replace))
    for failing_call in count():  # noqa: B007
        calls = count()
        try:
            with open_outputs(str(tmp_path / "a.npy"), str(tmp_path / "b.jsonl")) as files:
                for file in files:
                    file.write(b"new")
            break
        except type(fault):
            assert contents() == dict.fromkeys(existing, "old")
    assert failing_call == 4 + len(existing)  # two syncs, two renames, and one more for each old file
    assert contents() == {"a.npy": "new", "b.jsonl": "new"}


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    target, link = tmp_path / "target.jsonl", tmp_path / "link.jsonl"
    target.write_bytes(b"previous")
    target.chmod(0o600)
    link.symlink_to(target)
    with open_outputs(str(link)) as (file,):
        file.write(b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize(("name", "message"), [("missing/out.npy", "there is no folder"), (".", "not a regular file")])
def test_unwritable_names_are_refused_at_once(tmp_path, name, message):
    with pytest.raises(wn.InputError, match=message), open_outputs(str(tmp_path / name)):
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
    fields = {"input": 'é\n\r\x85\u2028\u2029\x1b\x7f\x9b"\\\ud800'}
    (line,) = json_line(fields).decode().splitlines()
    assert json.loads(line) == fields
    assert line.isprintable()
