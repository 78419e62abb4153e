from dataclasses import replace
from types import SimpleNamespace

import warpnet as wn
from benchmarks.checkpoints import decoders, word_tokenizer
from benchmarks.harness.shapes import TINY_LLAMA
from benchmarks.parts import speculation


def test_accepted_tokens_cost_no_step():
    assert speculation.decode_steps(SimpleNamespace(token_ids=[0] * 11, accepted_tokens=8)) == 2


def test_each_kind_of_row(setup):
    folder = decoders.with_tokenizer(setup.checkpoints, TINY_LLAMA, word_tokenizer.files, setup.scratch / "chat")
    chat, *_, step = speculation.cases(replace(setup, speculation_model=str(folder)))
    assert list(chat.measure().ratios) == ["plain decoding"]
    figures = step.measure()
    assert (list(figures.ratios), figures.error) == (["plain decoding"], "")


def test_a_step_that_drafts_nothing_does_not_pass_for_a_verifying_one(setup, monkeypatch):
    load = wn.load
    monkeypatch.setattr(wn, "load", lambda folder, device, **_: load(folder, device))
    for name in ("drafted_tokens", "accepted_tokens"):
        monkeypatch.setattr(wn.Generation, name, 0, raising=False)
    figures = speculation.cases(setup)[-1].measure()
    assert "0.0 tokens drafted" in figures.note
    assert "no whole draft" in figures.error
