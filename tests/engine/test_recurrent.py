"""A model with recurrent layers gives the replies of its uncached pass, whatever the engine does on the way."""

from queue import SimpleQueue

import numpy as np
import pytest

import warpnet as wn
from tests.engine.rig import change_traits
from tests.models import tiny
from tests.models.test_families import TOLERANCE
from warpnet.core.sampling import Sampling
from warpnet.engine import Request, cache

FAST, AWKWARD, PLAIN = (tiny.FOLDER / "decoders" / name for name in ("qwen3.5", "qwen3.5-multimodal", "qwen3"))
PROMPTS = [np.random.default_rng(length).integers(2, 48, length).tolist() for length in (150, 3, 61, 90)]
GREEDY = {"temperature": 0, "ignore_eos": True}


def assert_greedy(model, reply, dtype="float32"):
    logits = model.forward(reply.prompt_ids + reply.token_ids).numpy()[len(reply.prompt_ids) - 1 : -1]
    assert (logits.max(1) - logits[range(len(logits)), reply.token_ids]).max() < TOLERANCE[dtype]


def counters(model):
    return model._generator.engine().counters()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chunks_beside_decodes_and_a_chats_next_turn(device, dtype, monkeypatch):
    change_traits(monkeypatch, device, step_tokens=50, step_sequences=8, runs_ahead=True)
    model = wn.load(FAST, device, dtype)
    replies = model.generate_batch(PROMPTS, max_new_tokens=8, **GREEDY)
    replies.append(model.generate(PROMPTS[0] + replies[0].token_ids + [5] * 20, max_new_tokens=4, **GREEDY))
    assert replies[-1].reused_tokens == 128
    for reply in replies:
        assert_greedy(model, reply, dtype)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("folder", "speculate"),
    [(AWKWARD, "ngram"), (AWKWARD, AWKWARD), (AWKWARD, PLAIN), (PLAIN, AWKWARD)],
    ids=["ngram", "itself", "plain draft", "recurrent draft"],
)
def test_drafts_leave_the_reply_as_it_was(folder, speculate, ahead, device, monkeypatch):
    change_traits(monkeypatch, device, runs_ahead=ahead or device != "cpu")
    options = {"max_new_tokens": 24, "temperature": 0.7, "seed": 3, "ignore_eos": True}
    prompts = [[7, 8, 9] * 20, PROMPTS[1]]
    wanted = wn.load(folder, device, "float32").generate_batch(prompts, **options)
    model = wn.load(folder, device, "float32", speculate=speculate, draft_tokens=3)
    assert [reply.token_ids for reply in model.generate_batch(prompts, **options)] == [r.token_ids for r in wanted]
    assert counters(model).drafted_tokens and (speculate == "ngram" or counters(model).accepted_tokens)


def test_a_preempted_reply_is_the_uninterrupted_one(device, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_PAGES", 4)
    model = wn.load(AWKWARD, device, "float32")
    replies = model.generate_batch([PROMPTS[3], PROMPTS[2]], max_new_tokens=72, **GREEDY)
    assert counters(model).preemptions
    for reply in replies:
        assert_greedy(model, reply)


def test_a_cancelled_reply_leaves_nothing_in_its_slot(device):
    model = wn.load(AWKWARD, device, "float32")
    engine, ended = model._generator.engine(), SimpleQueue()
    request = Request(list(PROMPTS[0]), 250, Sampling(), frozenset(), ended.put, lambda _: engine.cancel([request]))
    engine.submit([request])
    assert ended.get(timeout=60).reason == "cancelled" and not counters(model).held_pages
    for prompt in PROMPTS[:2]:
        assert_greedy(model, model.generate(prompt, max_new_tokens=5, **GREEDY))


def test_scores_after_a_snapshot_are_the_uncached_ones(device):
    model, context = wn.load(AWKWARD, device, "float32"), PROMPTS[0]
    for ending in [3, 4, 5], [9] * 60, [6]:
        logits = model.forward(context + ending).numpy()[len(context) - 1 : -1].astype(np.float64)
        wanted = logits[range(len(ending)), ending] - np.log(np.exp(logits).sum(1))
        np.testing.assert_allclose(model.score([context], [ending]), [wanted.sum()], rtol=1e-5)
    assert counters(model).reused_tokens == 2 * 128


def test_a_step_can_be_profiled(device):
    model = wn.load(FAST, device)
    with wn.profile() as profile:
        model.generate(PROMPTS[2], max_new_tokens=2, **GREEDY)
    assert "gated delta" in str(profile)
