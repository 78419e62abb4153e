from benchmarks.harness.shapes import TINY_LLAMA, Decoder, Workload
from benchmarks.parts import recurrent


def test_each_kind_of_row(setup, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": 100, "head_dim": 16}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "initializer_range": 0.2}
    monkeypatch.setattr(recurrent, "QWEN", Decoder("tiny-Qwen3.5", recurrent.QWEN.config | sizes | heads))
    monkeypatch.setattr(recurrent, "PEER", TINY_LLAMA)
    monkeypatch.setattr(recurrent, "STEPS", [Workload(1, 9, 4, 0, 1)])
    monkeypatch.setattr(recurrent, "FIRST_TOKENS", [Workload(1, 70, 1, 0, 1)])
    step, first = (case.measure() for case in recurrent.cases(setup))
    assert list(step.ratios) == list(first.ratios) == [TINY_LLAMA.name]
    assert "of the limit" in step.note
