"""The engine on a GPU, through every kind of step, against the uncached pass. Each test also runs emulated."""

from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

import warpnet as wn
from tests.cuda.random_decoder import VOCAB, random_network
from tests.emulated.device import EmulatedDevice
from warpnet.backends import get_backend
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.core.batch import pack, unpack
from warpnet.core.operands import Heads
from warpnet.core.sampling import Bias, Sampling
from warpnet.engine import Constraint, Engine, Request, Speculation

# Logits have unit deviation, and about twenty roundings lie before them.
TOLERANCE = {"float32": 1e-4, "float16": 20 * 2.0**-11}
WINDOWS = (None, 70)


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.gpu), "emulated"])
def backend(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setitem(probe._opened, 0, CudaBackend(EmulatedDevice(), 132, hopper=True))
    backend = get_backend("cuda")
    monkeypatch.setattr(backend, "traits", replace(backend.traits, step_tokens=256, step_sequences=32), raising=False)
    return backend


def prompts(*lengths):
    """All repeat the same 11 tokens."""
    return [np.resize(np.random.default_rng(0).integers(VOCAB, size=11), length).tolist() for length in lengths]


def run(network, backend, requests, speculation=None):
    """Each request is a prompt, its count of new tokens, its `Sampling` and any other fields."""
    engine, done = Engine(network, backend, speculation), SimpleQueue()
    requests = [
        Request(list(ids), len(ids) + new, sampling, frozenset(), done.put, **fields)
        for ids, new, sampling, fields in requests
    ]
    try:
        engine.submit(requests)
        for _ in requests:
            assert done.get(timeout=300).error is None
    finally:
        engine.close()
    return requests


def log_probabilities(dtype, ids, **options):
    """After each token but the last, without a cache and on the CPU."""
    network = random_network("cpu", dtype, **options)
    capacity, packed = pack(np.array(ids[:-1]), [len(ids) - 1], padded=False)
    logits = network.logits(unpack(capacity, get_backend("cpu").upload(packed))).numpy().astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def assert_scored(request, dtype, **options):
    logs = log_probabilities(dtype, request.tokens, **options)[request.score_from - 1 :]
    wanted = logs[range(len(logs)), request.tokens[request.score_from :]]
    assert np.abs(np.array(request.logprobs) - wanted).max() < TOLERANCE[dtype]
    for row, top in zip(logs, request.top_logprobs, strict=True):
        assert len(top) == request.sampling.top_logprobs
        assert np.abs(np.array([*top.values(), 0]) - [*np.sort(row)[::-1][: len(top)], 0]).max() < TOLERANCE[dtype]


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_decodes_beside_chunks_and_windows_give_the_uncached_pass(backend, dtype, kernels):
    options, sampling = {"windows": WINDOWS}, Sampling(1.0, top_logprobs=2)
    requests = [(ids, 6, sampling, {"score_from": max(len(ids) - 40, 1)}) for ids in prompts(3, 110, 115, 62, 600, 1)]
    with wn.use_kernels(kernels):
        requests = run(random_network("cuda", dtype, **options), backend, requests)
    assert requests[2].reused == 64
    for request in requests:
        assert_scored(request, dtype, **options)


@pytest.mark.parametrize("depth", [1, 4, 7])
@pytest.mark.parametrize("drafter", ["ngram", "itself", "another"])
def test_drafts_leave_the_reply_as_it_was_in_float32(backend, drafter, depth):
    network = random_network("cuda", "float32", windows=WINDOWS)
    draft = {"ngram": None, "itself": network, "another": random_network("cuda", "float32", 64, Heads(2, 1, 32))}[
        drafter
    ]
    draft = draft and replace(draft, blocks=tuple(replace(b, attention=replace(b.attention)) for b in draft.blocks))
    few = tuple(Bias(token, 30.0) for token in range(3))  # so that a lookup often hits
    samplings = Sampling(biases=few), Sampling(1.0, seed=1, biases=few, frequency_penalty=0.1), Sampling(5.0, penalty=2)
    requests = [(ids, 24, sampling, {}) for ids, sampling in zip(prompts(5, 60, 120), samplings, strict=True)]
    plain, found = run(network, backend, requests), run(network, backend, requests, Speculation(draft, depth))
    assert [request.tokens for request in found] == [request.tokens for request in plain]
    accepted, drafted = (sum(getattr(request, name) for request in found) for name in ("accepted", "drafted"))
    assert 0 < accepted <= drafted and (drafter != "itself" or accepted > 0.8 * 3 * 22 * depth / (depth + 1))


@pytest.mark.parametrize("heads", [Heads(6, 2, 32), Heads(8, 2, 128)], ids=["32", "128"])
def test_verified_drafts_have_the_uncached_pass_in_16_bits(backend, heads):
    options, few = {"heads": heads, "windows": WINDOWS}, tuple(Bias(token, 30.0) for token in range(2))
    sampling = Sampling(1.0, biases=few, top_logprobs=1)
    requests = [(ids, 30, sampling, {"score_from": len(ids)}) for ids in prompts(5, 250)]
    for request in run(random_network("cuda", "float16", **options), backend, requests, Speculation(None, 4)):
        assert request.accepted
        assert_scored(request, "float16", **options)


class Counting(Constraint):
    """Allows only the ten tokens after the last."""

    def __init__(self, last):
        self.last = last

    def fill_mask(self, row):
        allowed = np.zeros(32 * len(row), np.uint8)
        allowed[self.last + 1 : self.last + 11] = 1
        row[:] = np.packbits(allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        self.last = token


def test_each_mask_follows_the_token_before_it(backend):
    network, (ids,) = random_network("cuda", "float32"), prompts(9)
    masked = [(ids, 40, Sampling(1.0, seed=start, masked=True), {"constraint": Counting(start)}) for start in (0, 500)]
    free = ids, 50, Sampling(1.0), {}
    *found, beside = run(network, backend, [*masked, free], Speculation(None, 3))
    for start, request in zip((0, 500), found, strict=True):
        assert set(np.diff([start, *request.tokens[9:]])) <= set(range(1, 11))
    assert beside.tokens == run(network, backend, [free])[0].tokens
