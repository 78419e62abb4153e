"""Log-probabilities, scores, biases, penalties and minimum lengths."""

import json
import math
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import warpnet as wn
from tests.tasks import scripted
from tests.tasks.generate import make_scores
from tests.tasks.generate.test_generate import CHAT, SAVED, reply
from tests.tasks.scripted import CONTEXT, ID, ODDS, ids

PEER = json.loads(make_scores.SCORES.read_text())
END = ID["</s>"]


@pytest.fixture(scope="module")
def llama(device):
    return wn.load(make_scores.FOLDER, device, "float32")


def test_scores_are_transformers(llama):
    tokens, spans = PEER["ids"], [(1, 90), (70, 90), (64, 65), (3, 3), (1, 2)]
    prompts, continuations = [tokens[:start] for start, _ in spans], [tokens[start:end] for start, end in spans]
    for _ in range(2):  # the second time, the prompts are in the cache
        scores = llama.score(prompts, continuations)
        assert scores.dtype == np.float32
        assert_allclose(scores, [sum(PEER["logprobs"][start - 1 : end - 1]) for start, end in spans], atol=1e-3)


def test_a_reply_s_logprobs_are_transformers(llama):
    for length in (1, 64, 90):
        answer = llama.generate(PEER["ids"][:length], max_new_tokens=1, temperature=0, logprobs=1)
        best = PEER["best_ids"][length - 1], pytest.approx(PEER["best_logprobs"][length - 1], abs=1e-3)
        assert (*answer.token_ids, *answer.logprobs) == best == answer.top_logprobs[0].popitem()


@pytest.mark.parametrize(("keys", "expected"), PEER["replies"], ids=[" ".join(keys) for keys, _ in PEER["replies"]])
def test_saved_keys_give_transformers_reply(tmp_path, device, keys, expected):
    folder = shutil.copytree(make_scores.FOLDER, tmp_path / "llama")
    (folder / SAVED).write_text(json.dumps({"eos_token_id": [], **keys}))
    answer = wn.load(folder, device, "float32").generate(make_scores.PROMPT, max_new_tokens=make_scores.NEW_TOKENS)
    assert answer.token_ids == expected != PEER["plain"][: len(expected)]


def test_logprobs_are_the_model_s_own_whatever_the_options(parrot):
    options = {"temperature": 3, "top_k": 4, "logit_bias": {ID["f"]: 3}, "frequency_penalty": 0.2, "seed": 1}
    answer = parrot.generate("d", max_new_tokens=20, logprobs=3, **options)
    assert answer == parrot.generate("d", max_new_tokens=20, **options)
    assert_allclose(answer.logprobs, [math.log(ODDS[letter]) for letter in answer.text], atol=1e-4)
    assert [list(top) for top in answer.top_logprobs] == [ids(*"abc")] * 20
    assert_allclose(list(answer.top_logprobs[-1].values()), np.log(list(ODDS.values())[:3]), atol=1e-4)


def test_every_token_has_one_and_none_unless_asked(parrot):
    with parrot.stream("g", logprobs=0) as stream:
        list(stream)
    assert stream.generation.top_logprobs == [{}] * 5
    assert len(stream.generation.logprobs) == len(stream.generation.token_ids) == 5
    assert (parrot.generate("g").logprobs, parrot.generate("g").top_logprobs) == (None, None)


def test_texts_are_scored_as_they_would_be_written(parrot):
    assert_allclose(parrot.score("d", ["b", "cf", ""]), np.log([0.25, 0.18 * 0.03, 1]), atol=1e-4)
    assert_allclose(parrot.score(["?", CHAT, ids("g")], [" a", "a", "xEN"]), 0, atol=1e-4)
    assert parrot.score([], []).shape == (0,)
    assert_allclose(parrot.score([ids("a")], [ids("a") * (CONTEXT - 1)]), (CONTEXT - 1) * math.log(0.35), atol=1e-2)


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        (["a"], ["b", "c"], "1 prompts and 2 continuations"),
        (["a"], "b", "a list of continuations"),
        (["a", []], ["b", "c"], "input 1 has no tokens"),
        (["a", "a"], ["b", [64]], "input 1 has token id 64"),
        (["a"], [None], "input 0 is None"),
        ([ids("a")], [ids("a") * CONTEXT], "has 201 tokens"),
    ],
)
def test_what_cannot_be_scored(parrot, prompts, continuations, message):
    with pytest.raises(wn.InputError, match=message):
        parrot.score(prompts, continuations)


def test_penalties_count_only_the_reply(parrot, load_scripted):
    def expected(presence, frequency):
        text = ""
        for _ in range(12):
            text += max(ODDS, key=lambda c: math.log(ODDS[c]) - presence * (c in text) - frequency * text.count(c))
        return text

    for presence, frequency in ((0.9, 0), (0, 0.4), (0.5, 0.3), (-1, 0.5)):
        penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
        assert parrot.generate("aaaab", max_new_tokens=12, **penalties).text == expected(presence, frequency)
    assert load_scripted({SAVED: penalties}).generate("aaaab", max_new_tokens=12).text == expected(-1, 0.5)


def test_logit_bias_also_when_sampling_without_a_seed(parrot):
    assert parrot.generate("d", max_new_tokens=3, logit_bias={ID["b"]: 0.4}).text == "bbb"
    assert parrot.generate("d", max_new_tokens=3, logit_bias={str(ID["b"]): 0.3}).text == "aaa"
    banned = dict.fromkeys(ids(*"abcd"), -math.inf)
    assert set(parrot.generate("d", max_new_tokens=150, temperature=1, logit_bias=banned).text) == set("ef")


@pytest.mark.parametrize("bias", [{}, {END: 100}, {END: 1}], ids=str)
def test_the_end_comes_no_sooner_than_the_minimum_and_then_has_its_bias(parrot, bias):
    _, tokens, reason = reply(parrot, "d", min_new_tokens=6, max_new_tokens=9, logit_bias=bias)
    assert (tokens, reason) == ((["a"] * 6 + ["</s>"], "stop") if bias == {END: 100} else (["a"] * 9, "length"))


def test_a_minimum_holds_back_ends_and_stop_strings(parrot):
    lure = {ID["l"]: 10}  # the best token after "z", if the end is banned
    assert reply(parrot, "g", min_new_tokens=4, logit_bias=lure)[0] == "xENDyz"
    assert reply(parrot, "g", min_new_tokens=5, max_new_tokens=7, logit_bias=lure)[0] == "xENDyzlml"
    assert reply(parrot, "l", min_new_tokens=5, stop="m")[::2] == ("mlmlml", "stop")
    assert "<|end|>" not in reply(parrot, "?", min_new_tokens=3, max_new_tokens=3, stop="<|end|>")[1]


def test_a_minimum_raises_only_a_default_limit(load_scripted):
    model = load_scripted({SAVED: {"max_new_tokens": 3}})
    assert model.generate("l", min_new_tokens=6).text == "mlmlml"
    with pytest.raises(wn.InputError, match="at least 6 tokens and at most 5"):
        model.generate("l", min_new_tokens=6, max_new_tokens=5)


def test_speculation_is_counted_and_changes_nothing(tmp_path, device, parrot):
    model = wn.load(scripted.make_folder(tmp_path), device, "float32", speculate="ngram", draft_tokens=3)
    options = {"min_new_tokens": 30, "logprobs": 2, "frequency_penalty": 0.01, "stop": "l"}
    answer, plain = model.generate("l", **options), parrot.generate("l", **options)
    assert (answer, plain.drafted_tokens, plain.accepted_tokens) == (plain, 0, 0)
    assert answer.drafted_tokens >= answer.accepted_tokens > 15
    assert_allclose(answer.logprobs, plain.logprobs, atol=1e-5)
    assert len(model.generate("l", min_new_tokens=30, logit_bias={END: 100}).token_ids) == 31


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logprobs": True}, "number of alternatives"),
        ({"presence_penalty": math.nan}, "presence_penalty must be"),
        ({"min_new_tokens": -1}, "min_new_tokens must be"),
        ({"min_new_tokens": 2, "choices": ["a"]}, "could give a reply that breaks choices"),
        ({"logit_bias": [1]}, "must be a dict"),
        ({"logit_bias": {64: 1}}, "not a token id from 0 to 63"),
        ({"logit_bias": {"a": 1}}, "not a token id"),
        ({"logit_bias": {1: math.nan}}, "a number of at most"),
        ({"logit_bias": {1: 1, "1": 2}}, "twice"),
    ],
    ids=str,
)
def test_impossible_options(parrot, options, message):
    with pytest.raises(wn.InputError, match=message):
        parrot.generate("d", **options)
