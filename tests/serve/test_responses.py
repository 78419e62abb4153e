"""`/v1/responses`, through OpenAI's client and held to that client's own types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.serve.running import HELLO, Server
from tests.tasks import scripted


def respond(server, given="hi", **options):
    return server.client.responses.create(model="parrot", input=given, **options)


def events_of(server, **fields):
    """A stream's events, each checked against its `event:` line and its type."""
    *blocks, rest = server.ask("/v1/responses", {"input": "hi", "stream": True, **fields}).body.split("\n\n")
    names, lines = zip(*(block.split("\n") for block in blocks), strict=True)
    adapter = TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_python(json.loads(line.removeprefix("data: "))) for line in lines]
    assert (list(names), rest) == ([f"event: {event.type}" for event in events], "")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_a_response(server, library):
    response = Response.model_validate(respond(server).to_dict())
    prompt_tokens = len(library["parrot"].generate(HELLO).prompt_ids)
    assert (response.output_text, response.status, response.model) == ("a b", "completed", "parrot")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt_tokens, 3, prompt_tokens + 3)


def test_a_cut_reply_is_incomplete(server):
    for response in (
        respond(server, max_output_tokens=1),
        events_of(server, model="parrot", max_output_tokens=1)[-1].response,
    ):
        assert (response.output_text, response.status, response.output[0].status) == ("a", "incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"


def test_instructions_parts_and_an_earlier_output_make_the_conversation(server, library):
    earlier = respond(server).output
    parts = [{"type": "input_text", "text": "and "}, {"type": "input_text", "text": "then"}]
    turns = [("system", "be brief"), ("user", "hi"), ("assistant", "a b"), ("user", "and then")]
    expected = library["parrot"].generate([{"role": role, "content": content} for role, content in turns])
    for output in (earlier, [item.model_dump() for item in earlier]):
        response = respond(server, [*HELLO, *output, {"role": "user", "content": parts}], instructions="be brief")
        assert response.usage.input_tokens == len(expected.prompt_ids)


def test_the_events_of_a_stream(server):
    events = events_of(server, model="parrot")
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert "".join(event.delta for event in events[4:-4]) == events[-4].text == events[-1].response.output_text == "a b"


def test_the_clients_stream_helper(server):
    with server.client.responses.stream(model="parrot", input="hi") as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert (snapshots[-1], stream.get_final_response().output_text) == ("a b", "a b")


def test_values_that_ask_for_nothing_are_taken(server):
    idle = {"store": False, "tools": [], "include": [], "truncation": "disabled", "text": {"format": {"type": "text"}}}
    assert respond(server, previous_response_id=None, metadata={"a": "b"}, **idle).output_text == "a b"


def test_a_failure_in_a_stream_is_an_error_event(tmp_path):
    def poison(weights):
        weights["model.embed_tokens.weight"][scripted.ID["<|end|>"]] = float("nan")

    (folder := tmp_path / "parrot").mkdir()
    scripted.make_folder(folder, change=poison)
    with Server(tmp_path, {"parrot": folder}, rig="slow steps") as server:
        last = events_of(server, ignore_eos=True)[-1]
        assert (last.type, last.code) == ("error", "not_finite")
        with pytest.raises(openai.APIError, match="not finite"):
            list(respond(server, stream=True, extra_body={"ignore_eos": True}))
