"""Tools and reasoning, on chats and responses, through OpenAI's client."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.serve.agent import ANSWER, ARGUMENTS, CHATTER, QUESTION, THOUGHT, TOOLS
from tests.serve.running import Server
from tests.serve.test_responses import events_of

FLAT_TOOLS = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]
WHOLE_TEXT = f"<think>{THOUGHT}</think>{CHATTER}"


def chat(server, messages=QUESTION, stream=False, **options):
    """The only choice, which the client's helper puts together if it is streamed."""
    completions, request = server.client.chat.completions, {"model": "agent", "messages": messages, **options}
    if not stream:
        return ChatCompletion.model_validate(completions.create(**request).to_dict()).choices[0]
    with completions.stream(**request) as events:
        return events.get_final_completion().choices[0]


def respond(server, given=QUESTION, stream=False, **options):
    responses, request = server.client.responses, {"model": "agent", "input": given, **options}
    if not stream:
        return Response.model_validate(responses.create(**request).to_dict())
    with responses.stream(**request) as events:
        return events.get_final_response()


def prompt_of(server, messages, **fields):
    tokens = server.ask("/tokenize", {"model": "agent", "messages": messages, **fields}).body["tokens"]
    return server.ask("/detokenize", {"model": "agent", "tokens": tokens}).body["prompt"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(server, stream):
    first = chat(server, stream=stream, tools=TOOLS)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("tide", given) for given in ARGUMENTS
    ]
    assert calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": call.id, "content": "noon"} for call in calls]
    for message in (first.message, first.message.model_dump()):
        second = chat(server, [*QUESTION, message, *results], stream, tools=TOOLS)
        assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", ANSWER, None)


def test_calls_results_and_reasoning_reach_the_template(server):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    earlier = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "noon"}]}
    prompt = prompt_of(server, [*QUESTION, earlier, result], tools=TOOLS, reasoning_effort="low")
    turns = '[assistant]Hm.c1={"name": "tide", "arguments": {"port": "Oban"}}[toolc1]noon'
    assert prompt.startswith(f"{json.dumps(TOOLS)}low[user]When is high tide?{turns}<told>")


@pytest.mark.parametrize("stream", [False, True])
def test_tool_choice_and_one_call_at_a_time(server, stream):
    assert chat(server, stream=stream, tools=TOOLS, tool_choice="none").message.content == WHOLE_TEXT
    named = {"type": "function", "function": {"name": "tide"}}
    for options in ({"parallel_tool_calls": False}, {"tool_choice": named}):
        (call,) = chat(server, stream=stream, tools=TOOLS, **options).message.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS[0]


def test_a_required_call_is_made_by_a_model_that_would_answer(server):
    tools = [{"type": "function", "function": {"name": "time"}}]
    choice = chat(server, [{"role": "user", "content": "noon"}], tools=tools, tool_choice="required")
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "time")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, None, WHOLE_TEXT),
        ({"separate_reasoning": True}, THOUGHT, CHATTER),
        ({"include_reasoning": True}, THOUGHT, CHATTER),
        ({"reasoning_effort": "high"}, THOUGHT, CHATTER),
        ({"include_reasoning": False}, None, CHATTER),
    ],
    ids=str,
)
def test_reasoning_has_its_own_field_if_the_request_asks(server, stream, fields, reasoning, content):
    message = chat(server, stream=stream, extra_body=fields).message.to_dict()
    assert (message.get("reasoning_content"), message.get("reasoning")) == (reasoning, reasoning)
    assert message["content"] == content


def test_or_if_the_server_does(tmp_path, paths):
    with Server(tmp_path, {"agent": paths["agent"]}, "--separate-reasoning") as server:
        message = chat(server).message
        assert (message.reasoning_content, message.content) == (THOUGHT, CHATTER)
        assert respond(server).output_text == CHATTER
        assert chat(server, extra_body={"separate_reasoning": False}).message.content == WHOLE_TEXT


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_of_responses(server, stream):
    first = respond(server, stream=stream, tools=FLAT_TOOLS)
    assert [(item.type, item.name, json.loads(item.arguments)) for item in first.output] == [
        ("function_call", "tide", given) for given in ARGUMENTS
    ]
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "noon"} for item in first.output]
    second = respond(server, [*QUESTION, *first.output, *results], stream, tools=FLAT_TOOLS)
    assert (first.status, second.output_text) == ("completed", ANSWER)
    named = respond(server, stream=stream, tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "tide"})
    assert (len(named.output), named.tool_choice.name, named.tools[0].name) == (1, "tide", "tide")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_s_reasoning_is_an_item_that_can_be_sent_back(server, stream):
    assert respond(server, stream=stream).output_text == WHOLE_TEXT
    response = respond(server, stream=stream, reasoning={"summary": "auto"})
    thought, _ = response.output
    assert (thought.type, thought.content[0].text, response.output_text) == ("reasoning", THOUGHT, CHATTER)
    assert response.usage.output_tokens_details.reasoning_tokens == 1
    as_chat = [*QUESTION, {"role": "assistant", "content": CHATTER, "reasoning_content": THOUGHT}, *QUESTION]
    expected = server.ask("/tokenize", {"model": "agent", "messages": as_chat}).body["count"]
    assert respond(server, [*QUESTION, *response.output, *QUESTION]).usage.input_tokens == expected


def test_the_events_of_reasoning_and_calls(server):
    def kinds(**fields):
        return [event.type.removeprefix("response.") for event in events_of(server, model="agent", **fields)[2:-1]]

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    thought, answer = (
        item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")
        for kind in ("reasoning_text", "output_text")
    )
    assert kinds(reasoning={"effort": "low"}) == thought + answer
    assert kinds(tools=FLAT_TOOLS) == 2 * item("function_call_arguments.delta", "function_call_arguments.done")
