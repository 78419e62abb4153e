"""Log-probabilities, echoes, penalties, biases, minimum lengths and several replies to a prompt."""

import math

import pytest
from numpy.testing import assert_allclose
from openai.types.chat import ChatCompletion

from tests.serve.running import HELLO
from tests.serve.test_completions import chat, complete
from tests.serve.test_responses import events_of, respond
from tests.tasks.generate.test_scores import PEER
from tests.tasks.scripted import CONTEXT, ID, ODDS, ids


def columns(server, prompt, stream, **options):
    """A completion's text and log-probabilities, joined if they come in chunks."""
    response = complete(server, prompt, stream=stream, **options)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    parts = [choice.logprobs.to_dict() for choice in choices]
    joined = {key: [value for part in parts for value in part[key]] for key in parts[0]}
    return "".join(choice.text for choice in choices), joined


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_s_logprobs(server, stream):
    text, found = columns(server, "d", stream, max_tokens=2, logprobs=2, logit_bias={ID["f"]: 9})
    assert (text, found["tokens"], found["text_offset"]) == ("ff", ["f", "f"], [0, 1])
    assert found["token_logprobs"] == pytest.approx([math.log(ODDS["f"])] * 2, abs=1e-4)
    assert found["top_logprobs"] == [pytest.approx({key: math.log(ODDS[key]) for key in "abf"}, abs=1e-4)] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_the_prompt_s_logprobs(server, stream):
    text, found = columns(server, "de<|end|>s", stream, echo=True, logprobs=0)
    sun = [f"bytes:\\x{byte:02x}" for byte in "🌞".encode()]
    assert (text, found["tokens"]) == ("de<|end|>st🌞u", ["<s>", "", "d", "e", "<|end|>", "s", "t", *sun, "u", "</s>"])
    assert found["text_offset"] == [0, 0, 0, 1, 2, 9, 10, 11, 11, 11, 11, 12, 13]
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert found["token_logprobs"][3] == pytest.approx(math.log(ODDS["e"]), abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [1, 3, CONTEXT])
def test_a_prompt_alone_is_scored(server, stream, length):
    text, found = columns(server, ids("b") * length, stream, echo=True, logprobs=1, max_tokens=0)
    assert text == "b" * length
    assert found["token_logprobs"] == pytest.approx([None, *[math.log(ODDS["b"])] * (length - 1)], abs=1e-4)


def test_an_echo_needs_no_logprobs(server):
    assert [choice.text for choice in complete(server, ["g", "s"], echo=True).choices] == ["gxENDyz", "st🌞u"]
    response = complete(server, "g", echo=True, max_tokens=0)
    assert (response.choices[0].text, response.choices[0].logprobs, response.usage.completion_tokens) == ("g", None, 0)


def test_the_requests_of_lm_eval_give_transformers_likelihoods(server):
    """Its `local-completions` model sends this body, drops the one new token, and compares each with the best."""
    spans = [(1, 90), (70, 90), (64, 65)]
    prompts = [PEER["ids"][:end] for _, end in spans] + [[*PEER["ids"], PEER["best_ids"][-1]]]
    body = {"model": "llama", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    *choices, greedy = server.ask("/v1/completions", body | {"prompt": prompts}).body["choices"]
    for choice, (start, end) in zip(choices, spans, strict=True):
        own, tops = (choice["logprobs"][key][start:-1] for key in ("token_logprobs", "top_logprobs"))
        assert sum(own) == pytest.approx(sum(PEER["logprobs"][start - 1 : end - 1]), abs=1e-3)
        assert_allclose([max(top.values()) for top in tops], PEER["best_logprobs"][start - 1 : end - 1], atol=1e-3)
    assert greedy["logprobs"]["token_logprobs"][-2] == max(greedy["logprobs"]["top_logprobs"][-2].values())


def test_a_chat_s_and_a_response_s_logprobs(server, library):
    expected = library["parrot"].generate(HELLO, logprobs=2)
    whole = ChatCompletion.model_validate(chat(server, logprobs=True, top_logprobs=2).to_dict()).choices[0].logprobs
    assert [(entry.token, bytes(entry.bytes)) for entry in whole.content] == [
        ("a", b"a"),
        (" b", b" b"),
        ("<|end|>", b""),
    ]
    assert [entry.logprob for entry in whole.content] == pytest.approx(expected.logprobs)
    assert [[other.logprob for other in entry.top_logprobs] for entry in whole.content] == [
        pytest.approx(list(top.values())) for top in expected.top_logprobs
    ]
    entries = whole.to_dict()["content"]
    with server.client.chat.completions.stream(model="parrot", messages=HELLO, logprobs=True, top_logprobs=2) as stream:
        assert stream.get_final_completion().choices[0].logprobs.to_dict()["content"] == entries
    for response in (respond(server, top_logprobs=2), events_of(server, model="parrot", top_logprobs=2)[-1].response):
        assert response.output[0].content[0].to_dict()["logprobs"] == entries
    assert len(respond(server, include=["message.output_text.logprobs"]).output[0].content[0].logprobs) == 3


def test_each_chunk_has_the_logprobs_of_its_own_text(strict):
    chunks = list(complete(strict, "l", stream=True, logprobs=0, max_tokens=30))
    assert len(chunks) > 3
    assert all("".join(chunk.choices[0].logprobs.tokens) == chunk.choices[0].text for chunk in chunks)


@pytest.mark.parametrize("options", [{"presence_penalty": 1}, {"frequency_penalty": 0.5}], ids=str)
def test_penalties(server, library, options):
    text = complete(server, "d", max_tokens=9, **options).choices[0].text
    assert text == library["parrot"].generate("d", max_new_tokens=9, **options).text != "a" * 9


def test_a_bias_and_a_minimum_on_every_route(server):
    fields = {"logit_bias": {ID["</s>"]: 100, ID["q"]: 60}, "min_tokens": 4}
    assert complete(server, "g", extra_body=fields).choices[0].text == "qqqq"
    assert chat(server, extra_body=fields).choices[0].message.content == "qqqq"
    assert respond(server, extra_body=fields).output_text == "qqqq"


def test_several_replies_to_each_prompt(server, library):
    options, prompts = {"temperature": 1, "seed": 5}, ["d", "ee"]
    response = complete(server, prompts, n=3, max_tokens=12, **options)
    expected = [
        library["parrot"].generate(prompt, max_new_tokens=12, temperature=1, seed=seed).text
        for prompt in prompts
        for seed in (5, 6, 7)
    ]
    assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(expected))
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (7, 72)
    assert len({choice.text for choice in complete(server, "d", n=4, max_tokens=40, temperature=1).choices}) == 4


def test_a_streamed_chat_of_several_replies(server):
    with server.client.chat.completions.stream(model="parrot", messages=HELLO, n=2) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(message.role, message.content) for message in messages] == [("assistant", "a b")] * 2


def test_the_replies_to_one_prompt_share_its_pages(strict):
    """It fills two pages, and each reply has a third."""
    with complete(strict, ids("e") * 129, n=3, max_tokens=62, stream=True) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].index == 2)
        strict.gate.touch()
        assert (strict.metric("running"), strict.metric("cache_pages")) == (3, 2 + 3)
