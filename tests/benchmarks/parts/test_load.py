from dataclasses import replace

import pytest

from benchmarks.harness.cases import WARPNET
from benchmarks.load.warpnet_engine import WarpNetEngine

pytest.importorskip("torch")
pytest.importorskip("transformers")

from benchmarks.parts import load


class Forgetful(WarpNetEngine):
    """Reads only the end of each prompt."""

    def generate(self, prompts, new_tokens):
        return super().generate([prompt[-4:] for prompt in prompts], new_tokens)


def test_both_engines_are_checked_against_transformers(setup, monkeypatch):
    monkeypatch.setattr(load, "VllmEngine", Forgetful)
    (case,) = load.cases(replace(setup, only=("throughput",), vllm_path=setup.scratch))
    case.prepare()
    figures = case.measure()
    assert list(figures.values) == [WARPNET]
    assert figures.error.startswith("vLLM is wrong")
