"""Replies that are held to a schema, a regular expression or a list of choices."""

import json
import re
import time

import pytest

from tests.serve.agent import ARGUMENTS, QUESTION, THOUGHT, TIDE
from tests.serve.running import Server, answer_of
from tests.serve.test_tools import chat, respond

BY_SCHEMA = {"type": "json_schema", "json_schema": {"name": "Tide", "schema": TIDE, "strict": True}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [BY_SCHEMA, {"type": "json_object"}], ids=lambda form: form["type"])
def test_the_content_is_json_and_the_reasoning_is_apart(server, stream, form):
    choice = chat(server, stream=stream, response_format=form)
    assert (json.loads(choice.message.content), choice.finish_reason) == (ARGUMENTS[0], "stop")
    assert choice.message.reasoning_content == THOUGHT
    flat = {"type": form["type"], **form.get("json_schema", {})}
    assert json.loads(respond(server, stream=stream, text={"format": flat}).output_text) == ARGUMENTS[0]


def test_a_completion_takes_a_schema(server):
    answer = server.ask("/v1/completions", {"model": "agent", "prompt": "a", "response_format": BY_SCHEMA})
    assert json.loads(answer.body["choices"][0]["text"]) == ARGUMENTS[0]


@pytest.mark.parametrize(
    ("fields", "pattern"), [({"regex": r"\d\d:\d\d"}, r"\d\d:\d\d"), ({"choices": ["ebb", "flood"]}, "ebb|flood")]
)
def test_a_regex_or_choices_on_every_route(server, fields, pattern):
    completion = server.client.completions.create(model="agent", prompt="a", n=2, temperature=1, extra_body=fields)
    texts = [choice.text for choice in completion.choices]
    texts += [chat(server, extra_body=fields).message.content, respond(server, extra_body=fields).output_text]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [*range(10**5)]}}}}, "200,000"),
        ({"regex": "a" * 10_001}, "limit of 10,000"),
        ({"choices": ["abc"] * 10**5}, "limit of 200,000"),
        ({"tools": [{"name": "f", "description": "a" * 10**6}]}, "limit of 200,000"),
        ({"regex": "(a"}, "regex is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "a json_schema that holds a schema"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "response_format must be"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "pass only one"),
        ({"choices": ["a"], "ignore_eos": True}, "ignore_eos could give a reply that breaks choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_too_large_or_unsupported_is_refused_before_any_work(server, fields, words):
    steps, started = server.metric("batches_total", model="agent"), time.monotonic()
    answer = server.ask("/v1/chat/completions", {"model": "agent", "messages": QUESTION, "stream": True, **fields})
    assert (answer.status, words in answer.message) == (400, True), answer.message
    assert time.monotonic() - started < 5
    assert server.metric("batches_total", model="agent") == steps


def test_compiling_holds_up_no_other_reply_of_the_model(tmp_path, paths):
    with Server(tmp_path, {"agent": paths["agent"]}, rig="held compiler") as server:
        server.gate.touch()
        connections = [server.send("/v1/completions", {"prompt": "a", "choices": [str(n)]}) for n in range(8)]
        server.wait_for("queue_places", 8)
        assert THOUGHT in chat(server, stream=True).message.content
        server.gate.unlink()
        assert [answer_of(connection).body["choices"][0]["text"] for connection in connections] == list("01234567")
