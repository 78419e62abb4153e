"""Whole conversations reach a chat template that has the limits of gpt-oss's."""

import pytest

import warpnet as wn
from tests.tasks.structured.puppet import QUESTION, TOOLS, make_folder, parts, say

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description + ';' }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
    "({{ m.content or m.thinking }})<|channel|>{{ m.tool_calls[0].function.name }}"
    "{% elif m.role != 'system' or loop.first %}[{{ m.content }}]{% endif %}"
    "{% endfor %}<|start|>assistant"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wn.load(make_folder(tmp_path_factory.mktemp("harmony"), TEMPLATE), "cpu")


def shown(model, *messages, **options):
    return model.chat_prompt([*QUESTION, *messages], **options).removesuffix("<|start|>assistant")


def test_a_reply_with_reasoning_a_remark_and_a_call_can_be_sent_back(model):
    reply = say(
        model,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Oban"}<|call|>',
        tools=TOOLS,
    )
    assert parts(reply) == ("Hm.", "Wait.", [("tide", {"port": "Oban"})])
    prompt = shown(model, reply.message, {"role": "tool", "content": "noon"}, tools=TOOLS)
    assert prompt == "The times of the tides;;[When is high tide?](Hm.\n\nWait.)<|channel|>tide[noon]"


def test_each_of_several_calls_comes_before_its_own_result(model):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("a", "b", "c")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("b", "a")]
    prompt = shown(model, {"role": "assistant", "tool_calls": calls}, *results)
    assert prompt == "[When is high tide?]()<|channel|>b[B]()<|channel|>a[A]()<|channel|>c"


def test_later_instructions_join_the_first(model):
    system = [{"role": "system", "content": text} for text in ("Be brief.", "Use French.")]
    assert shown(model, *system) == "[Be brief.\n\nUse French.][When is high tide?]"
