import pytest

from benchmarks.harness import corpus, shapes
from benchmarks.harness.prompts import Prompts


def test_operation_counts():
    assert shapes.Gemm(2, 3, 5).flops == 60
    assert shapes.Attention(4, 4096, 16, 16, 128).flops == 2**39
    assert shapes.Attention(4, 4096, 16, 4, 128, causal=True).flops == 2**38


def test_the_corpus_repeats_and_mixes_lengths():
    texts = corpus.texts(500)
    lengths = [len(text.split()) for text in texts]
    assert texts == corpus.texts(500)
    assert min(lengths) < 10 < 100 < max(lengths)


def test_no_two_prompts_start_alike():
    prompts = Prompts(50)
    drawn = prompts.batch(50, 3)
    assert drawn == Prompts(50).batch(50, 3)
    assert sorted(prompt[0] for prompt in drawn) == list(range(50))
    with pytest.raises(ValueError, match="50 tokens"):
        prompts.one(3)
