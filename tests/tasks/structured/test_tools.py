"""How tools, calls and results reach the prompt, and which options are refused."""

import json
import pickle

import pytest

import warpnet as wn
from tests.tasks.structured.puppet import END, QUESTION, TEMPLATES, TOOLS, prepare, say

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "noon"}
LOOP = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]}, RESULT, RESULT]
ARGUMENTS = "{% for m in messages if m.tool_calls %}{{ SHOWN }}{% endfor %}"


def test_a_template_that_knows_tools_gets_them(models):
    model = models["qwen"]
    assert model.chat_prompt(QUESTION, tools=TOOLS).startswith(json.dumps(TOOLS) + "When")
    assert model.chat_prompt(QUESTION, tools=[{"name": "get-time"}]).startswith(json.dumps(TOOLS[1:]))
    assert model.chat_prompt(QUESTION, tools=TOOLS, tool_choice="none") == model.chat_prompt(QUESTION)


def test_otherwise_the_messages_carry_them(models):
    prompt = models["plain"].chat_prompt([{"role": "system", "content": "Be brief."}, *LOOP], tools=TOOLS)
    system, _, rest = prompt.partition("\n[user] ")
    assert system.startswith("[system] Be brief.\n\nYou can call")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    result = "<tool_response>\nnoon\n</tool_response>"
    assert rest == f"When is high tide?\n[assistant] {CALL}\n[user] {result}\n{result}\n[assistant]"
    assert models["plain"].chat_prompt(LOOP) == f"[user] {rest}"


def test_a_template_that_refuses_a_system_message_gets_them_from_the_user(load_puppet):
    model = load_puppet("{{ raise_exception('no tools') if messages[0].role == 'system' }}" + TEMPLATES["plain"])
    prompt = model.chat_prompt(QUESTION, tools=TOOLS)
    assert prompt.startswith("[user] You can call") and prompt.endswith("\n\nWhen is high tide?\n[assistant]")


@pytest.mark.parametrize(
    "shown", ["m.tool_calls[0].function.arguments | tojson", "'' + m.tool_calls[0].function.arguments"]
)
def test_arguments_are_given_in_the_form_that_the_template_needs(load_puppet, shown):
    assert load_puppet(ARGUMENTS.replace("SHOWN", shown)).chat_prompt(LOOP) == '{"port": "Oban"}'


def test_a_reply_is_a_message(models):
    model = models["plain"]
    reply = say(model, f"<think>Hm.</think>Wait.\n{CALL}{END}", tools=TOOLS)
    (call,) = reply.tool_calls
    assert call == wn.ToolCall(call.id, "tide", {"port": "Oban"})
    assert reply.message == {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": call.id, "type": "function", "function": {"name": "tide", "arguments": call.arguments}}],
    }
    assert f"[assistant] Wait.\n{CALL}\n" in model.chat_prompt([*QUESTION, reply.message, RESULT], tools=TOOLS)
    assert pickle.loads(pickle.dumps(reply)).message == reply.message


def test_the_engines_replies_have_content(parrot):
    question = [{"role": "user", "content": "a"}]
    with parrot.stream(question) as stream:
        assert "".join(stream) == "a b"
    for reply in (parrot.generate(question), stream.generation):
        assert reply.message == {"role": "assistant", "content": "a b"}
    assert parrot.generate("g").content == "xENDyz"


def test_an_unknown_way_to_call_is_warned_of(load_puppet):
    with pytest.warns(wn.WarpNetWarning, match="does not know how this model writes tool calls"):
        prepare(load_puppet("{{ tools }}"), QUESTION, tools=TOOLS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS[0]}, "list of dicts"),
        ({"tools": [{"type": "web_search"}]}, "only 'function'"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\] must have a function whose name"),
        ({"tools": [{"function": "a"}]}, "must have a function"),
        ({"tools": [{"name": "f", "inputSchema": {}}]}, "has 'inputSchema'; put its schema"),
        ({"tools": [{"function": {"name": "f"}, "parameters": {}}]}, "has 'parameters'; put its schema"),
        ({"tools": [{"function": {"name": "f"}, "strict": "yes"}]}, "must be true or false"),
        ({"tools": [{"name": "f", "parameters": {"port": "string"}}], "tool_choice": "f"}, "'port' but no keyword"),
        ({"tools": TOOLS * 2}, "two functions called 'tide'"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tools": [{"name": "f", "description": {1}}]}, "cannot be written as JSON"),
        ({"tools": [{"name": "f", "description": "a" * 200_000}]}, "over the limit of 200,000"),
        ({"tools": [{"name": f"f{index}"} for index in range(129)]}, "over the limit of 128"),
        ({"tools": TOOLS, "tool_choice": "moon"}, "a name from tools"),
        ({"tools": TOOLS, "tool_choice": {"function": []}}, "a name from tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"parallel_tool_calls": 1}, "True or False"),
    ],
)
def test_bad_options(models, options, message):
    with pytest.raises(wn.InputError, match=message):
        models["qwen"].generate(QUESTION, **options)


def test_bad_prompts(models):
    with pytest.raises(wn.InputError, match="not a list of chat messages, which tools need"):
        models["qwen"].generate("a", tools=TOOLS)
    with pytest.raises(wn.InputTypeError, match="as the calls of message 1"):
        models["qwen"].generate([*QUESTION, {"role": "assistant", "tool_calls": ["tide"]}])
