"""What `generate`, `generate_batch` and `stream` say, on a model whose words are known."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest

import warpnet as wn
from tests.tasks import scripted
from tests.tasks.scripted import CONTEXT, ID, ODDS, SUN, ids
from warpnet.tasks.generate import options

SAVED = "generation_config.json"
CHAT = [{"role": "user", "content": "hi"}]


def reply(model, prompt, **settings):
    """The reply's text, tokens and reason, which must be the same when it is streamed."""
    whole, stream = model.generate(prompt, **settings), model.stream(prompt, **settings)
    assert "".join(stream) == whole.text
    assert stream.generation == whole
    return whole.text, [scripted.VOCAB[token] for token in whole.token_ids], whole.finish_reason


def test_a_text_gets_special_tokens_and_its_continuation_keeps_its_first_space(parrot):
    assert reply(parrot, "?") == (" a b c", ["▁a", "▁b", "<|end|>", "▁c", "</s>"], "stop")
    whole = parrot.generate("?")
    assert whole.prompt_ids == ids("<s>", "▁", "?")
    assert isinstance(whole, wn.Generation)
    assert 0 < whole.first_token_seconds < whole.seconds
    assert pickle.loads(pickle.dumps(whole)) == whole
    for form in (list, tuple, np.array, iter):
        assert parrot.generate(form(whole.prompt_ids)) == whole


def test_a_chat_has_one_bos_and_also_ends_at_the_tokenizers_eos(parrot):
    assert reply(parrot, CHAT) == ("a b", ["▁a", "▁b", "<|end|>"], "stop")
    assert parrot.generate(CHAT).prompt_ids == ids("<s>", *"user:▁hi", "<0x0A>", "?")


def test_a_batch_keeps_its_order_and_may_mix_kinds(parrot):
    prompts = ["l", CHAT, ids("g"), "?"]
    assert parrot.generate_batch(prompts, max_new_tokens=9) == [parrot.generate(p, max_new_tokens=9) for p in prompts]
    assert parrot.generate_batch([]) == []
    assert [whole.text for whole in parrot.generate_batch(np.array([ids("N"), ids("Dy")]))] == ["Dyz", "z"]


def test_stop_strings(parrot):
    assert reply(parrot, "g", stop="END") == ("x", ["xE", "N", "Dy"], "stop")
    assert reply(parrot, "g", stop="END", max_new_tokens=2) == ("xEN", ["xE", "N"], "length")
    assert reply(parrot, "g", stop="END", max_new_tokens=3) == ("x", ["xE", "N", "Dy"], "stop")
    assert reply(parrot, "g", stop=["y", "ND", "absent"])[0] == "xE"
    assert reply(parrot, "g", stop=["ENz", "z!", "g"])[::2] == ("xENDyz", "stop")
    assert reply(parrot, "s", stop="🌞") == ("t", ["t", *SUN], "stop")
    assert list(parrot.stream("g", stop="ENz")) == ["x", "ENDy", "z"]


def test_a_stop_string_may_be_a_special_token(parrot):
    assert reply(parrot, "?", stop="<|end|>") == (" a b", ["▁a", "▁b", "<|end|>"], "stop")
    assert reply(parrot, "g", stop=["a", "</s>"], ignore_eos=True)[::2] == ("xENDyz", "stop")
    assert reply(parrot, "?", stop="▁a")[0] == " a b c"  # an ordinary token's name is not its text
    with pytest.raises(wn.InputError, match="stop holds a lone surrogate"):
        parrot.generate("?", stop="\ud800")


def test_a_stream_never_splits_a_character(parrot):
    assert list(parrot.stream("s")) == ["t", "🌞", "u"]
    assert reply(parrot, "s", max_new_tokens=3) == ("t\ufffd\ufffd", ["t", *SUN[:2]], "length")


def test_any_of_several_eos_ids_ends_a_reply(load_scripted, device):
    model = load_scripted({SAVED: {"eos_token_id": ids("N", "▁b")}}, device)
    assert reply(model, "g") == ("xE", ["xE", "N"], "stop")
    assert reply(model, "?") == (" a", ["▁a", "▁b"], "stop")
    assert reply(model, "g", ignore_eos=True, max_new_tokens=3) == ("xENDy", ["xE", "N", "Dy"], "length")


def test_the_context_bounds_a_reply_and_a_prompt(parrot):
    assert parrot.context_length == CONTEXT
    for length in (1, CONTEXT - 1):
        whole = parrot.generate(ids("l") * length, max_new_tokens=10**30)
        assert (len(whole.token_ids), whole.finish_reason) == (CONTEXT - length, "length")
    for length in (CONTEXT, 1000):
        with pytest.raises(wn.InputError, match=f"input 1 has {length:,} tokens, but the model's context is 200"):
            parrot.generate_batch(["l", ids("l") * length])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, ODDS),
        ({"temperature": 2.0}, {letter: odds**0.5 for letter, odds in ODDS.items()}),
        ({"top_k": 2}, {"a": 0.35, "b": 0.25}),
        ({"top_p": 0.7}, {"a": 0.35, "b": 0.25, "c": 0.18}),
        ({"min_p": 0.3}, {"a": 0.35, "b": 0.25, "c": 0.18, "d": 0.12}),
        ({"temperature": 0.5, "top_k": 4, "top_p": 0.9}, {"a": 0.35**2, "b": 0.25**2, "c": 0.18**2}),
    ],
)
def test_sampled_frequencies(parrot, settings, weights):
    texts = [parrot.generate(ids("a"), max_new_tokens=190, seed=seed, **settings).text for seed in range(5)]
    counts, total = Counter("".join(texts)), 5 * 190
    assert (counts.keys(), counts.total()) == (weights.keys(), total)
    expected = {letter: total * weight / sum(weights.values()) for letter, weight in weights.items()}
    chi_square = sum((counts[letter] - mean) ** 2 / mean for letter, mean in expected.items())
    assert chi_square < [10.83, 13.82, 16.27, 18.47, 20.52][len(weights) - 2]  # exceeded once in 1,000


def test_a_seed_repeats_whatever_else_is_running(parrot):
    settings = {"temperature": 1.0, "max_new_tokens": 40}
    first = parrot.generate(ids("a"), seed=2**64 - 1, **settings)
    assert parrot.generate_batch(["l", ids("a"), "g"], seed=2**64 - 1, **settings)[1] == first
    assert parrot.generate(ids("a"), seed=2**32 - 1, **settings) != first
    assert len({whole.text for whole in parrot.generate_batch([ids("a")] * 4, **settings)}) == 4


def test_the_repetition_penalty_sees_the_prompt_and_the_reply(parrot):
    assert parrot.generate(ids("b"), repetition_penalty=5.0, max_new_tokens=6).text == "acdefa"


def test_the_checkpoints_defaults_apply_until_overruled(load_scripted):
    saved = {"do_sample": True, "top_k": 2, "temperature": 5.0, "max_new_tokens": 60, "stop_strings": ["N"]}
    model = load_scripted({SAVED: saved})
    text = model.generate(ids("a"), seed=0, top_k=None).text
    assert (set(text), len(text)) == ({"a", "b"}, 60)
    assert len(set(model.generate(ids("a"), seed=0, top_k=4).text)) == 4
    assert model.generate(ids("a"), temperature=0, max_new_tokens=9).text == "a" * 9
    assert model.generate("g", temperature=0).text == "xE"
    assert model.generate("g", temperature=0, stop=[]).text == "xENDyz"


def test_without_do_sample_only_the_caller_turns_sampling_on(load_scripted):
    model = load_scripted({SAVED: {"top_k": 2, "temperature": 5.0, "max_length": 50}})
    assert model.generate(ids("a"), seed=0).text == "a" * 49
    assert model.generate(ids("a"), temperature=1e-50).text == "a" * 49
    assert set(model.generate(ids("a"), seed=0, top_p=0.99).text) == {"a", "b"}


def test_the_usual_length_limit(load_scripted):
    model = load_scripted({"config.json": {"max_position_embeddings": 1000}})
    assert len(model.generate("l").token_ids) == options.DEFAULT_NEW_TOKENS == 512


def test_saved_settings_that_are_unapplied_or_impossible(load_scripted):
    with pytest.warns(wn.WarpNetWarning, match="sets num_beams, sequences of several tokens in bad_words_ids, which"):
        load_scripted({SAVED: {"num_beams": 4, "suppress_tokens": [1], "typical_p": 1.0, "bad_words_ids": [[1, 2]]}})
    wrong_lists = {"stop_strings": [3]}, {"suppress_tokens": 3}, {"sequence_bias": [[1, 2]]}
    for saved in ({"top_p": 7}, {"eos_token_id": "2"}, {"do_sample": "yes"}, *wrong_lists):
        with pytest.raises(wn.CheckpointError, match=f"{SAVED}.*{next(iter(saved))}"):
            load_scripted({SAVED: saved})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_new_tokens", [0, -1, 1.5, True]),
        ("temperature", [-0.1, math.nan, math.inf, 1e39, "1"]),
        ("top_k", [-1, 2.5]),
        ("top_p", [0, 1.5, math.nan]),
        ("min_p", [-0.1, 1.1]),
        ("repetition_penalty", [0, -1, math.inf]),
        ("seed", [-1, 2**64, 0.5]),
        ("stop", [3, [3], b"a"]),
        ("ignore_eos", ["no"]),
        ("template_variables", [[1], {1: 2}]),
    ],
)
def test_an_impossible_value_is_refused_at_the_call(parrot, name, values):
    for value in values:
        for method, prompt in (parrot.generate, "a"), (parrot.stream, "a"), (parrot.generate_batch, []):
            with pytest.raises(wn.InputError, match=f"{name} must be") as caught:
                method(prompt, **{name: value})
            assert str(caught.value).endswith(f"got {value!r}")


def test_an_unknown_option_or_an_empty_stop_is_refused(parrot):
    with pytest.raises(TypeError, match="'max_tokens' is not an option"):
        parrot.generate("a", max_tokens=3)
    with pytest.raises(wn.InputError, match="empty text"):
        parrot.generate("a", stop=["b", ""])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "has no tokens"),
        ([1, 64], "token id 64 at position 1"),
        ([-1], "token id -1 at position 0"),
        ([1.5], "not a sequence of integer"),
        ([1, "a"], "not a sequence of integer"),
        (["a", "b"], "generate_batch takes several"),
        ([[1], [2]], "generate_batch takes several"),
        (None, "is None, not a text"),
        (CHAT[0], "not a text"),
        ("a\ud800", "lone surrogate"),
        ("~", "tokens that the weights lack"),
        ([{"content": "a"}], "as message 0"),
        ([*CHAT, "a"], "as message 1"),
        ([{"role": "user", "content": None}], "content of message 0"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content of message 0"),
    ],
)
def test_a_bad_prompt_is_named(parrot, prompt, message):
    with pytest.raises(wn.InputError, match=f"input 1 .*{message}") as caught:
        parrot.generate_batch(["a", prompt])
    assert caught.value.index == 1


def test_a_batch_is_not_one_prompt(parrot):
    for prompts in ("abc", [1, 2], CHAT):
        with pytest.raises(wn.InputTypeError):
            parrot.generate_batch(prompts)


def test_logits_that_overflow_raise_and_suggest_a_dtype(load_scripted, device):
    def overflow_after_z(weights):
        column = np.zeros((64, 64), np.float32)
        column[:, ID["z"]] = 1000
        weights |= {f"model.layers.0.mlp.{name}_proj.weight": column for name in ("gate", "up")}

    model = load_scripted(None, device, "float16", change=overflow_after_z)
    with pytest.raises(wn.NumericError, match=r"input 1 .*overflow float16.*dtype='bfloat16'"):
        model.generate_batch(["?", "g"])
    stream = model.stream("g")
    assert [next(stream) for _ in range(4)] == ["xE", "N", "Dy", "z"]
    with pytest.raises(wn.NumericError):
        next(stream)
    with pytest.raises(wn.NumericError):
        model.forward(ids("z"))
    assert model.generate("?").text == " a b c"
    assert load_scripted(None, device, "bfloat16", change=overflow_after_z).generate("g").text == "xENDyz"


def test_a_folder_without_a_tokenizer_works_on_ids(load_scripted, device):
    model = load_scripted(None, device, tokenizer=False)
    whole = model.generate(ids("N"))
    assert (whole.text, whole.token_ids, model.can_chat) == ("", ids("Dy", "z", "</s>"), False)
    for call in (lambda: model.generate("a"), lambda: model.stream([1]), lambda: model.generate([1], stop="a")):
        with pytest.raises(wn.MissingFileError, match="takes only token ids"):
            call()


def test_an_encoder_refuses(bert):
    assert (bert.can_generate, bert.can_chat) == (False, False)
    for method in (bert.generate, bert.generate_batch, bert.stream):
        with pytest.raises(wn.UnsupportedError, match="cannot generate"):
            method(["a"])
