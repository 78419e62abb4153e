"""The comparison with llama.cpp, for which WarpNet on NumPy stands in."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import warpnet as wn
from benchmarks import gguf_agreement
from tests.foreign.gguf_files import altered
from tests.foreign.test_gguf_tokenizer import BYTE_LEVEL, keys

MANUAL = {"first": "ab ab's 1212 ba", "second": "ba 12 ss ab a"}


class Peer:
    """What the comparison uses of `llama_cpp.Llama`."""

    def __init__(self, path, **_):
        self._model, self._ids = wn.load(path, "cpu"), []

    def tokenize(self, text, special):
        return self._model.tokenize(text.decode())

    def reset(self):
        self._ids = []

    def eval(self, ids):
        self._ids += ids
        with wn.use_kernels("numpy"):
            logits = self._model.forward(self._ids).numpy()
        self.scores = np.pad(logits, ((0, 5), (0, 0)))  # it has a row for each place of the context


class WrongPeer(Peer):
    def tokenize(self, text, special):
        return super().tokenize(text.replace(b"ss", b"s"), special)

    def eval(self, ids):
        super().eval(ids)
        self.scores *= -1


@pytest.fixture
def row_against(monkeypatch, capsys, tmp_path):
    path = str(altered("llama-3", tmp_path, keys(BYTE_LEVEL)))

    def row(peer):
        monkeypatch.setitem(sys.modules, "llama_cpp", SimpleNamespace(Llama=peer))
        monkeypatch.setattr(gguf_agreement, "topics", MANUAL)
        monkeypatch.setattr(gguf_agreement, "held_out", lambda: list(MANUAL.values()))
        monkeypatch.setattr(sys, "argv", ["gguf_agreement", path])
        gguf_agreement.main()
        heading, cells = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
        assert len(heading) == len(cells) and cells[0] == path
        return cells[1:]

    return row


def test_a_peer_that_agrees_has_the_same_ids_and_no_divergence(row_against):
    same, kl, top, ours, theirs = row_against(Peer)
    assert (same, top, theirs) == ("3 of 3", "100.0%", "0.00000")
    assert abs(float(kl)) < 1e-4 and float(ours) < 1e-4


def test_a_peer_that_differs_shows_in_its_own_columns(row_against):
    same, kl, top, ours, theirs = row_against(WrongPeer)
    assert (same, top) == ("2 of 3", "0.0%")
    assert float(ours) < 1e-4 and min(float(kl), float(theirs)) > 0.01
