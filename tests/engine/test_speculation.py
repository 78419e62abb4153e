"""In float32, neither speculating nor a bound on memory changes a reply; and the arguments that ask for them."""

import pickle
from functools import cache
from queue import SimpleQueue

import numpy as np
import pytest

import warpnet as wn
from tests.engine import toy
from tests.engine.rig import change_traits
from tests.models import tiny
from tests.tasks import scripted
from warpnet.core.sampling import Bias, Sampling
from warpnet.engine import Request
from warpnet.engine import cache as engine_cache

DECODERS = tiny.FOLDER / "decoders"
RANDOM = np.random.default_rng(0).integers(48, size=256).tolist()
PROMPTS = [[3], RANDOM[:5] * 12, RANDOM[:62], RANDOM[:9] * 14]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.2, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.2},
]


def load(name, device, speculate=None, **options):
    """The draft "self" is nearly always right."""
    draft = speculate if speculate in (None, "ngram") else DECODERS / (name if speculate == "self" else speculate)
    return wn.load(DECODERS / name, device, "float32", speculate=draft, **options)


def replies(model):
    batches = [model.generate_batch(PROMPTS, max_new_tokens=14, ignore_eos=True, seed=1, **own) for own in SETTINGS]
    limited = [model.generate(PROMPTS[1], max_new_tokens=new, temperature=0, ignore_eos=True) for new in (1, 2, 3, 6)]
    ended = model.generate_batch(PROMPTS[:2], max_new_tokens=30, temperature=1, seed=2)
    at_the_end = [
        model.generate(RANDOM[: model.max_length - spare], max_new_tokens=50, ignore_eos=True, seed=3, **SETTINGS[2])
        for spare in (1, 2, 11)
    ]
    assert [len(reply.token_ids) for reply in at_the_end] == [1, 2, 11]
    return batches, limited, ended, at_the_end


@cache
def plain_replies(name, device):
    return replies(load(name, device))


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("name", "speculate", "draft_tokens"),
    [
        ("llama", "ngram", None),
        ("llama", "gpt2", 2),  # whose context is the shorter
        ("llama", "mistral", None),  # whose window makes a second group
        ("gpt2", "ngram", 7),
        ("gpt2", "self", 3),
        ("mistral", "ngram", 3),
        ("mistral", "self", 7),
        ("phi3-longrope", "self", 4),
        ("phi3-longrope", "qwen3", 1),
    ],
)
def test_the_reply_is_the_unspeculated_one(name, speculate, draft_tokens, ahead, device, monkeypatch):
    expected = plain_replies(name, device)
    change_traits(monkeypatch, device, runs_ahead=ahead, pads_to_buckets=ahead)
    model = load(name, device, speculate, draft_tokens=draft_tokens)
    assert replies(model) == expected
    counters = model._generator.counters()
    assert counters.held_pages == 0
    if speculate == "self":
        assert counters.accepted_tokens > counters.generated_tokens / 2
    elif draft_tokens:
        assert 0 < counters.accepted_tokens < counters.drafted_tokens


class _WideParity(toy.OtherParity):
    def fill_mask(self, row):
        row.fill(0)
        super().fill_mask(row)


def scored(model):
    """Replies with every option that the engine has, and the scores of their prompts too."""
    done, requests = SimpleQueue(), []
    for index, prompt in enumerate([PROMPTS[0], PROMPTS[1][:45], *PROMPTS[2:]]):
        constraint, biases = _WideParity() if index == 0 else None, (Bias(5, 2.0, len(prompt) + 9),)
        penalties = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "reply_start": len(prompt)}
        sampling = Sampling(0.7, seed=index, biases=biases, top_logprobs=2, masked=index == 0, **penalties)
        limit = len(prompt) + (6 if constraint else 25)
        requests.append(Request(list(prompt), limit, sampling, frozenset(), done.put, None, constraint, score_from=1))
    model._generator.engine().submit(requests)
    assert {done.get(timeout=60).reason for _ in requests} == {"length"}
    return requests


@pytest.mark.parametrize("speculate", [None, "ngram", "self"])
def test_scores_biases_and_masks_survive_drafts_and_preemption(speculate, device, monkeypatch):
    plain = load("mistral", device)
    expected = [request.tokens for request in scored(plain)]
    change_traits(monkeypatch, device, runs_ahead=True, pads_to_buckets=True, step_tokens=64, step_sequences=16)
    monkeypatch.setattr(engine_cache, "_MOST_PAGES", 3)
    model = load("mistral", device, speculate, draft_tokens=speculate and 3)
    requests = scored(model)
    assert [request.tokens for request in requests] == expected
    assert [token % 2 for token in expected[0][1:]] == [1, 0] * 3
    for request in requests:
        logits = plain.forward(request.tokens).numpy()[:-1]
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        np.testing.assert_allclose(request.logprobs, logprobs[np.arange(len(logits)), request.tokens[1:]], atol=1e-4)
        assert [next(iter(top)) for top in request.top_logprobs] == logits.argmax(axis=1).tolist()
    counters = model._generator.counters()
    assert counters.preemptions
    assert bool(counters.drafted_tokens) == bool(speculate)


@pytest.mark.parametrize("speculate", ["ngram", "self"])
def test_a_stop_string_ends_the_reply_among_accepted_drafts(speculate, device, tmp_path):
    folder = scripted.make_folder(tmp_path)
    plain = wn.load(folder, device, "float32")
    model = wn.load(folder, device, "float32", speculate=folder if speculate == "self" else speculate, draft_tokens=5)
    reasons = set()
    for seed in range(8):
        options = {"temperature": 1, "seed": seed, "stop": ["aab", "cd"], "max_new_tokens": 20}
        expected = plain.generate("abaabab", **options)
        assert model.generate("abaabab", **options) == expected
        assert "".join(model.stream("abaabab", **options)) == expected.text
        reasons.add(expected.finish_reason)
    assert "stop" in reasons
    assert model._generator.counters().accepted_tokens


@pytest.mark.parametrize("speculate", [None, "ngram", "self"])
def test_max_memory_bounds_the_model_and_keeps_its_replies(speculate):
    prompts = [RANDOM[start : start + 120] for start in range(24)]
    options = {"max_new_tokens": 12, "temperature": 1, "seed": 1, "ignore_eos": True}
    drafts = {"draft_tokens": 3} if speculate else {}
    roomy = load("llama", "cpu", speculate, **drafts)
    expected = load("llama", "cpu").generate_batch(prompts, **options)
    roomy.generate_batch(prompts, **options)
    weights = roomy._generator._network.weight_bytes * (2 if speculate == "self" else 1)
    most = weights + roomy._generator.counters().cache_bytes
    model = load("llama", "cpu", speculate, max_memory=most, **drafts)
    assert model.generate_batch(prompts, **options) == expected
    scratch = model._generator.engine()._budget.scratch_bytes
    assert scratch > 0
    assert weights + scratch + model._generator.counters().cache_bytes <= most


def test_too_little_memory_is_refused_by_name():
    weights = load("llama", "cpu")._generator._network.weight_bytes
    with pytest.raises(wn.OutOfMemoryError, match="max_memory leaves 1,000; raise it"):
        load("llama", "cpu", max_memory="1kB")
    with pytest.raises(wn.OutOfMemoryError, match="max_memory"):
        load("llama", "cpu", "self", max_memory=weights * 3 // 2)
    with pytest.raises(wn.OutOfMemoryError, match=r"room for 0 tokens .* max_memory"):
        load("llama", "cpu", max_memory=weights + 10_000).generate([1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draft_tokens": 3}, wn.InputError, "needs speculate"),
        ({"speculate": True}, TypeError, "speculate must be"),
        ({"speculate": ""}, wn.InputError, "speculate must be"),
        *(({"speculate": "ngram", "draft_tokens": bad}, wn.InputError, "draft_tokens") for bad in (0, 8, 2.5, True)),
        ({"speculate": DECODERS / "qwen3-embedder"}, wn.UnsupportedError, "no language-model head"),
        ({"speculate": tiny.FOLDER / "bert"}, wn.UnsupportedError, "no language-model head"),
        ({"speculate": DECODERS / "missing"}, wn.WarpNetError, "missing"),
        *(({"max_memory": bad}, wn.InputError, "max_memory must be") for bad in (0, -1, "lots", True, float("nan"))),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        wn.load(DECODERS / "llama", "cpu", **options)


def test_a_model_or_a_draft_that_does_not_suit_is_refused(tmp_path):
    with pytest.raises(wn.UnsupportedError, match="cannot speculate"):
        wn.load(tiny.FOLDER / "bert", "cpu", speculate="ngram")
    with pytest.raises(wn.UnsupportedError, match="and the model 48"):
        wn.load(DECODERS / "llama", "cpu", speculate=scripted.make_folder(tmp_path))


@pytest.mark.parametrize("speculate", ["ngram", "self"])
def test_a_pickle_keeps_the_arguments(speculate):
    model = load("llama", "cpu", speculate, draft_tokens=2, max_memory="64MiB")
    expected = model.generate(PROMPTS[1], max_new_tokens=20, temperature=0, ignore_eos=True)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.generate(PROMPTS[1], max_new_tokens=20, temperature=0, ignore_eos=True) == expected
    assert copy._recipe.max_memory == 64 << 20
    assert copy._generator.counters().drafted_tokens == model._generator.counters().drafted_tokens > 0
