"""`cache_dtype="fp8"`."""

import pickle

import pytest

import warpnet as wn
from benchmarks import cache_quality
from benchmarks.quantization_quality import MODEL, divergence, held_out, log_probabilities
from tests.models import tiny

IDS = [index * 7 % 48 for index in range(150)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "llama-awkward", "gpt-oss", "gemma2", "qwen3.5-moe"])
def test_scores_stay_near_the_plain_caches(name, dtype, device):
    """Three bits of mantissa move each key and value by 2.7% of itself, as a root mean square."""
    models = (wn.load(tiny.FOLDER / "decoders" / name, device, dtype, cache_dtype=kind) for kind in (None, "fp8"))
    prompts = [IDS[:length] for length in range(5, 150, 5)]
    plain, narrow = (model.score(prompts, [[token] for token in range(len(prompts))]) for model in models)
    assert 0 < (plain - narrow).std() < 0.1 * plain.std()


def test_the_cache_takes_a_byte_for_each_element_and_a_pickle_keeps_it():
    def cache_bytes(model):
        model.generate(IDS, max_new_tokens=3)
        return model._require_generator().engine().counters().cache_bytes

    plain, narrow = (wn.load(tiny.FOLDER / "decoders/llama", "cpu", "bfloat16", cache_dtype=k) for k in (None, "fp8"))
    assert cache_bytes(plain) == 2 * cache_bytes(narrow) == 2 * cache_bytes(pickle.loads(pickle.dumps(narrow)))


def test_refusals():
    with pytest.raises(wn.UnsupportedError, match="cache_dtype='int8' is not supported; use 'fp8'"):
        wn.load(tiny.FOLDER / "decoders/llama", "cpu", cache_dtype="int8")
    with pytest.raises(wn.UnsupportedError, match="cannot generate, so it takes no cache_dtype"):
        wn.load(tiny.FOLDER / "bert", "cpu", cache_dtype="fp8")


@pytest.mark.hub
def test_smollm2_with_fp8_weights_too_stays_near_float32():
    texts, model = held_out()[:1], wn.load(MODEL, "cpu", quantize="fp8", cache_dtype="fp8")
    exact = log_probabilities(wn.load(MODEL, "cpu", "float32"), texts)
    assert divergence(exact, cache_quality.cached_log_probabilities(model, texts))[0] < 0.05
