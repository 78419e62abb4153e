from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.parts import gemma


def test_the_decoders_rows(setup, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6, "vocab_size": 100, "head_dim": 2}
    lengths = {"sliding_window": 256, "max_position_embeddings": 4096, "initializer_range": 0.2}
    monkeypatch.setattr(gemma, "GEMMA", Decoder("tiny-Gemma", gemma.GEMMA.config | sizes | lengths))
    monkeypatch.setattr(gemma, "STEP", Workload(1, 9, 4, 0, 1))
    monkeypatch.setattr(gemma, "LONG_TOKENS", 2048)
    assert 0.5 < gemma.cache_size(setup).ratios["what its windows need"] < 1
    assert list(gemma.step(setup).ratios) == ["its weights at 3 TB/s"]
