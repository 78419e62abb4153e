"""Every tiny decoder through `Model`: a reply is the same however it is cached, chunked, batched or interrupted."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn
from tests.engine.rig import change_traits
from tests.models import tiny
from tests.models.cached import sequences_of
from tests.models.test_families import TOLERANCE, assert_close
from warpnet.backends import get_backend
from warpnet.core import dtypes
from warpnet.engine import cache
from warpnet.engine.budget import Budget

GENERATORS = [name for name in tiny.DECODERS if "token_logits" in tiny.expected(name)]
SAMPLE = ["decoders/gemma4", "decoders/gpt2", "decoders/mistral", "decoders/phi3-longrope", "decoders/qwen3"]
PROMPTS = [np.random.default_rng(length).integers(48, size=length).tolist() for length in (3, 60, 1, 64, 65, 130)]
# Greedy replies of random weights soon repeat one token, which would hide a mistake.
SAMPLED = {"temperature": 1.0, "seed": 7, "repetition_penalty": 1.2, "ignore_eos": True, "max_new_tokens": 20}


def load(name, device, dtype="float32", **options):
    return wn.load(tiny.FOLDER / name, device, dtype, **options)


@pytest.mark.parametrize("name", GENERATORS)
def test_forward_gives_transformers_logits(name, device):
    model, stored = load(name, device), tiny.expected(name)
    logits = [model.forward(ids) for ids in sequences_of(stored)]
    assert {(tensor.dtype, tensor.device) for tensor in logits} == {("float32", model.device)}
    assert_close(np.concatenate(logits)[stored["rows"]], stored["token_logits"], "float32")


@pytest.mark.parametrize("name", ["decoders/qwen3-embedder", "decoders/mistral-bidirectional"])
def test_without_a_head_forward_gives_hidden_states(name, device):
    model, stored = load(name, device), tiny.expected(name)
    hidden = np.concatenate([model.forward(ids) for ids in sequences_of(stored)])
    assert_close(hidden[stored["rows"]], stored["hidden"], "float32")
    with pytest.raises(wn.UnsupportedError, match="no language-model head"):
        model.generate([1])


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", ["decoders/gpt2-classifier", "decoders/qwen3-classifier"])
def test_a_classifier_reads_the_last_token_that_is_not_padding(name, device, dtype):
    model, stored = load(name, device, dtype), tiny.expected(name)
    assert sequences_of(stored)[1][-1] == 1
    assert_close(model.logits(sequences_of(stored)), stored["logits"], dtype)
    assert_close(model.logits([1, 1, 1]), model.logits([1]), dtype)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", GENERATORS)
def test_each_greedy_token_is_the_best_without_a_cache(name, device, dtype):
    model = load(name, device, dtype)
    for reply in model.generate_batch(PROMPTS[:4], max_new_tokens=8, ignore_eos=True):
        assert len(reply.token_ids) == 8
        for count, token in enumerate(reply.token_ids):
            logits = model.forward(reply.prompt_ids + reply.token_ids[:count]).numpy()[-1]
            assert logits.max() - logits[token] < TOLERANCE[dtype]


@pytest.fixture(scope="module", params=SAMPLE)
def alone(request, device):
    """A checkpoint, and its reply to each prompt from an empty cache."""
    return request.param, [load(request.param, device).generate(prompt, **SAMPLED) for prompt in PROMPTS]


def test_batched_and_reused_equal_alone(alone, device):
    name, expected = alone
    model = load(name, device)
    assert len({token for reply in expected for token in reply.token_ids}) > 20
    assert model.generate_batch(PROMPTS, **SAMPLED) == expected
    again = model.generate_batch(PROMPTS, **SAMPLED)
    assert again == expected
    assert [reply.reused_tokens for reply in again] == [0, 0, 0, 0, 64, 128]


def test_chunked_equals_whole(alone, device, monkeypatch):
    change_traits(monkeypatch, device, step_tokens=23, step_sequences=3)
    assert load(alone[0], device).generate_batch(PROMPTS, **SAMPLED) == alone[1]


def test_preempted_equals_uninterrupted(alone, device, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_PAGES", 3)
    model = load(alone[0], device)
    assert model.generate_batch(PROMPTS, **SAMPLED) == alone[1]
    assert model._generator.counters().preemptions or "longrope" in alone[0]


def test_padded_steps_that_run_ahead_equal_alone(alone, device, monkeypatch):
    change_traits(monkeypatch, device, pads_to_buckets=True, runs_ahead=True)
    assert load(alone[0], device).generate_batch(PROMPTS, **SAMPLED) == alone[1]


def test_threads_equal_alone(alone, device):
    model = load(alone[0], device)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **SAMPLED), PROMPTS * 3)) == alone[1] * 3


def test_a_later_turn_reuses_the_earlier_ones(device):
    model = load("decoders/llama", device)
    first = model.generate(PROMPTS[1], **SAMPLED | {"max_new_tokens": 75})
    second = model.generate(prompt := [*first.prompt_ids, *first.token_ids, 4, 5], **SAMPLED)
    assert second.reused_tokens == 128
    assert second == load("decoders/llama", device).generate(prompt, **SAMPLED)


def test_at_ten_times_the_window_the_cache_holds_two_and_a_chunk(device, tmp_path, monkeypatch):
    window, chunk = 128, 64
    change_traits(monkeypatch, device, step_tokens=chunk, step_sequences=8, cache_growth_bytes=0)
    settings = {"sliding_window": window, "max_position_embeddings": 2048}
    model = load(tiny.altered("decoders/mistral", tmp_path, config=settings), device)
    model.generate([1], max_new_tokens=1)
    page_bytes = model._generator.counters().cache_bytes
    prompt = np.random.default_rng(0).integers(48, size=9 * window).tolist()
    reply = model.generate(prompt, max_new_tokens=window, temperature=0, repetition_penalty=1, ignore_eos=True)
    assert model._generator.counters().cache_bytes // page_bytes * 64 < 2 * window + chunk
    logits = model.forward(prompt + reply.token_ids).numpy()[len(prompt) - 1 : -1]
    assert (logits.max(axis=1) - logits[np.arange(window), reply.token_ids]).max() < TOLERANCE["float32"]


def test_what_does_not_fit_is_refused_with_the_numbers(device, monkeypatch):
    monkeypatch.setattr(type(get_backend(device)), "free_bytes", lambda backend: 150_000)
    with pytest.raises(wn.OutOfMemoryError, match=r"weights take [\d,]+ bytes .* has 150,000 free"):
        load("decoders/llama", device)
    monkeypatch.undo()
    monkeypatch.setattr(Budget, "room", lambda budget, cache_bytes: 100_000 - cache_bytes)
    model = load("decoders/gpt2", device)
    with pytest.raises(wn.OutOfMemoryError, match=r"input 1 .* 130 tokens needs 196,608 bytes .* room for 64 tokens"):
        model.generate_batch([[1], PROMPTS[-1]], max_new_tokens=2)
    assert len(model.generate([1], max_new_tokens=2, ignore_eos=True).token_ids) == 2


UNDER_A_LIMIT = """
import resource, sys
import numpy as np
import warpnet as wn
from warpnet.backends.numpy.memory import free_bytes

model = wn.load(sys.argv[1], "cpu")
model.forward([1])
resource.setrlimit(getattr(resource, sys.argv[2]), (4 * 10**9, 4 * 10**9))
assert free_bytes() < 4 * 10**9
model.generate([1], max_new_tokens=2)
ballast = np.empty(free_bytes() - 2**27, np.uint8)  # leaves fewer addresses than the cache has yet to use
cache = model._generator._engine._cache
assert cache.pagers[0].take(2**28 // cache.layout.page_bytes(0))
print(model.generate([3, 4, 5], max_new_tokens=8, temperature=0).token_ids)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_cache_keeps_within_a_limit_on_addresses_and_can_fill_them(limit, tmp_path):
    folder = tiny.altered("decoders/llama", tmp_path, config={"max_position_embeddings": 1 << 18})
    command = [sys.executable, "-c", UNDER_A_LIMIT, folder, limit]
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each reserves addresses
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=one_thread, timeout=120)
    assert json.loads(output) == wn.load(folder, "cpu").generate([3, 4, 5], max_new_tokens=8, temperature=0).token_ids
