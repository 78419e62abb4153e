"""Both kinds of completion, whole and streamed, through OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serve.running import HELLO, Server
from tests.tasks import scripted


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model="parrot", messages=messages, **options)


def complete(server, prompt, model="parrot", **options):
    return server.client.completions.create(model=model, prompt=prompt, **options)


def test_chat(server, library):
    reply, expected = chat(server), library["parrot"].generate(HELLO)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "a b", "stop")
    counts = len(expected.prompt_ids), 3, len(expected.prompt_ids) + 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == counts
    assert (reply.object, reply.model) == ("chat.completion", "parrot")


@pytest.mark.parametrize("counted", [False, True])
def test_a_streamed_chat_has_totals_only_if_asked(server, counted):
    chunks = list(chat(server, stream=True, stream_options={"include_usage": counted}))
    if counted:
        totals = chunks.pop()
        assert (totals.choices, totals.usage.completion_tokens) == ([], 3)
    assert [chunk.to_dict().get("usage", "absent") for chunk in chunks] == [None if counted else "absent"] * len(chunks)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a b"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(chunks[0].id, "chat.completion.chunk")}


def test_the_clients_stream_helper_and_its_message_sent_back(server):
    with server.client.chat.completions.stream(model="parrot", messages=HELLO) as stream:
        assert stream.get_final_completion().choices[0].message.content == "a b"
    message = chat(server).choices[0].message
    for again in (message, message.model_dump()):
        assert chat(server, [*HELLO, again, *HELLO]).choices[0].message.content == "a b"


def test_a_stream_ends_in_done_and_comes_before_the_reply_has_ended(strict):
    answer = strict.ask("/v1/completions", {"model": "parrot", "prompt": "l", "max_tokens": 30, "stream": True})
    *events, done, rest = answer.body.split("\n\n")
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert (answer.headers.get_content_type(), done, rest) == ("text/event-stream", "data: [DONE]", "")
    assert ("".join(pieces), len(pieces) > 3) == ("ml" * 15, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        ("s", {}, "t🌞u", "stop"),
        (scripted.ids("<s>", "s"), {}, "t🌞u", "stop"),
        ("g", {"stop": "END"}, "x", "stop"),
        ("g", {"stop": ["q", "END"]}, "x", "stop"),
        ("g", {"stop": "END", "max_tokens": 2}, "xEN", "length"),
        ("g", dict.fromkeys(("stop", "max_tokens", "temperature", "top_p", "seed", "n", "logprobs")), "xENDyz", "stop"),
        ("d", {"top_p": 0, "temperature": 2, "seed": -1, "max_tokens": 9}, "a" * 9, "length"),
        ("l", {"max_tokens": 10**6}, ("ml" * 99)[: scripted.CONTEXT - 3], "length"),
    ],
)
def test_completions(server, stream, prompt, options, text, reason):
    response = complete(server, prompt, stream=stream, **options)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text, reason)


def test_several_prompts(server):
    response = complete(server, ["s", "l", "g"], max_tokens=8)
    assert [(choice.index, choice.text) for choice in response.choices] == [(0, "t🌞u"), (1, "ml" * 4), (2, "xENDyz")]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (9, 20)
    texts = ["", "", ""]
    for chunk in complete(server, ["s", "l", "g"], max_tokens=8, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in response.choices]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_either_name_of_the_limit(server, name):
    (choice,) = chat(server, **{name: 1}).choices
    assert (choice.message.content, choice.finish_reason) == ("a", "length")


def test_text_parts_equal_the_string_and_a_developer_is_the_system(server):
    parts = [{"type": "text", "text": "hello "}, {"type": "text", "text": "there"}]
    plain = chat(server, [{"role": "system", "content": "hello there"}])
    assert chat(server, [{"role": "developer", "content": parts}]).usage.prompt_tokens == plain.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}], ids=len)
def test_continue_final_message(server, stream, fields):
    messages = [*HELLO, {"role": "assistant", "content": "so?"}]
    response = chat(server, messages, stream=stream, extra_body={"continue_final_message": True, **fields})
    pieces = [chunk.choices[0].delta for chunk in response] if stream else [response.choices[0].message]
    assert "".join(piece.content or "" for piece in pieces) == " a b"  # a new message would lose the first space


def test_values_that_ask_for_nothing_are_taken(server):
    idle = {"n": 1, "tools": [], "response_format": {"type": "text"}, "presence_penalty": 0.0, "logprobs": False}
    assert chat(server, user="someone", stop=[], **idle).choices[0].message.content == "a b"


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ""},
        {"stop": ["", "q"]},
        {"top_k": -1},
        {"reasoning_effort": "none"},
        {"min_tokens": 0, "stop_token_ids": [], "typical_p": 1.0, "skip_special_tokens": True},
    ],
    ids=str,
)
def test_other_servers_values_for_off_are_taken(server, fields):
    assert chat(server, extra_body=fields).choices[0].message.content == "a b"


def test_top_k_of_minus_one_keeps_every_token(server, library):
    text = complete(server, "a", temperature=1, seed=3, max_tokens=40, extra_body={"top_k": -1}).choices[0].text
    assert text == library["parrot"].generate("a", temperature=1, seed=3, max_new_tokens=40, top_k=0).text


def test_the_default_length_and_no_reasoning(tmp_path):
    template = "{% if enable_thinking is false %}g{% else %}l{% endif %}"
    (folder := tmp_path / "thinker").mkdir()
    scripted.make_folder(folder, {"tokenizer_config.json": {"chat_template": template}})
    with Server(tmp_path, {"parrot": folder}, "--default-max-tokens=6") as server:
        options = [{}, {"max_tokens": 8}, {"reasoning_effort": "none"}]
        assert [chat(server, **given).choices[0].message.content for given in options] == ["ml" * 3, "ml" * 4, "xENDyz"]
        options = [{}, {"max_output_tokens": 8}, {"reasoning": {"effort": "none"}}]
        responses = [server.client.responses.create(model="parrot", input="hi", **given) for given in options]
        assert [response.output_text for response in responses] == ["ml" * 3, "ml" * 4, "xENDyz"]


def test_concurrent_sampled_replies_are_the_librarys(server, library):
    def reply(seed):
        options = {"max_tokens": 20, "temperature": 1.0, "seed": seed, "extra_body": {"ignore_eos": True, "top_k": 30}}
        return "".join(c.choices[0].text for c in complete(server, "the cat" * seed, "llama", stream=True, **options))

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(reply, range(1, 13)))
    options = {"max_new_tokens": 20, "temperature": 1.0, "ignore_eos": True, "top_k": 30}
    assert texts == [library["llama"].generate("the cat" * seed, seed=seed, **options).text for seed in range(1, 13)]
    assert len(set(texts)) == 12


@pytest.mark.parametrize("stream", [False, True])
def test_a_nan_is_an_error(server, stream):
    with pytest.raises(openai.InternalServerError, match="not finite"):
        complete(server, "z", "damaged parrot", stream=stream)
    with pytest.raises(openai.APIError, match="not finite"):  # after some tokens
        list(complete(server, "g", "damaged parrot", stream=stream))
