from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.harness import host_timing

pytest.importorskip("torch")

from benchmarks.parts import encoders
from benchmarks.peers import encoder_comparison


def test_both_rows_of_a_large_batch_share_one_captured_peer(setup, monkeypatch):
    captures = []

    def capture():
        captures.append(np.sqrt)
        return np.sqrt

    monkeypatch.setattr(encoder_comparison, "Tuned", lambda *_: SimpleNamespace(capture=capture))
    monkeypatch.setattr(encoder_comparison, "sustained_times", partial(host_timing.sustained_times, turn_s=0))
    comparison = encoder_comparison.Comparison(None, np.full((2, 2), 4.0), np.full((2, 2), 2.0))
    monkeypatch.setattr(encoders, "_prepare", lambda *_: (comparison, SimpleNamespace(embed=np.sqrt), np.sqrt))
    short, sustained = (case.measure() for case in encoders.cases(setup) if case.process == "BERT-base, 32 x 512")
    assert list(short.ratios) == ["tuned PyTorch", "eager transformers"]
    assert list(sustained.ratios) == ["tuned PyTorch"]
    assert len(captures) == 1
