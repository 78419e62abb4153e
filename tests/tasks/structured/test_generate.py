"""Constraints and tools, through the engine."""

import json
import re

import jsonschema
import pytest

import warpnet as wn
from tests.tasks import scripted
from tests.tasks.structured.puppet import QUESTION, TIDE, TOOLS
from warpnet.tasks.structured.constraint import GrammarConstraint


def test_the_likeliest_allowed_token_is_drawn(parrot):
    prompt = scripted.ids("a")
    assert parrot.generate(prompt, max_new_tokens=3).text == "aaa"
    reply = parrot.generate(prompt, regex="[c-f][d-f]🌞")
    assert (reply.text, reply.content, reply.finish_reason) == ("cd🌞", "cd🌞", "stop")
    assert "".join(parrot.stream(prompt, regex="[c-f][d-f]🌞")) == "cd🌞"
    assert parrot.generate(prompt, regex="b{9}", max_new_tokens=4).finish_reason == "length"


def test_constrained_and_free_replies_share_steps(parrot):
    with parrot.stream("l", max_new_tokens=150) as free:
        replies = parrot.generate_batch(["a"] * 40, regex="[b-d]{3,6}:", temperature=1)
        assert "".join(free) == "ml" * 75
    assert all(re.fullmatch("[b-d]{3,6}:", reply.text) for reply in replies)
    assert len({reply.text for reply in replies}) > 5


def test_a_constraint_holds_under_speculation(tmp_path, device):
    model = wn.load(scripted.make_folder(tmp_path), device, "float32", speculate="ngram")
    assert model.generate("lmlmlmlml", regex="(ml){4}z").text == "mlmlmlmlz"


def test_a_constraint_that_fails_ends_only_its_own_reply(parrot, monkeypatch):
    advance = GrammarConstraint.advance
    monkeypatch.setattr(GrammarConstraint, "advance", lambda self, token: advance(self, 0))
    with parrot.stream("l", max_new_tokens=150) as free:
        with pytest.raises(wn.InputError, match="cannot be held to its constraint"):
            parrot.generate("a", regex="abc")
        assert "".join(free) == "ml" * 75


def test_a_model_without_an_end_token_takes_no_constraint(load_scripted):
    model = load_scripted({"config.json": {"eos_token_id": None}, "tokenizer_config.json": {"eos_token": None}})
    with pytest.raises(wn.UnsupportedError, match="no eos_token_id"):
        model.generate("a", regex="a")


@pytest.fixture(scope="module")
def smol(device):
    return wn.load("HuggingFaceTB/SmolLM2-135M-Instruct", device)


@pytest.mark.hub
def test_a_real_model_fills_a_schema(smol):
    schema = TIDE | {"additionalProperties": False}
    for reply in smol.generate_batch([QUESTION] * 4, json_schema=schema, temperature=1.5):
        jsonschema.validate(json.loads(reply.content), schema)


@pytest.mark.hub
def test_a_real_model_that_knows_no_tools_calls_one_and_reads_its_result(smol):
    messages = [{"role": "user", "content": "When is high tide in Oban?"}]
    reply = smol.generate(messages, tools=TOOLS, tool_choice="required")
    (call,) = reply.tool_calls
    assert (reply.finish_reason, reply.content, call.name, call.arguments["port"]) == ("tool_calls", "", "tide", "Oban")
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "High tide in Oban is at 14:35."}]
    assert smol.generate(messages, tools=TOOLS, tool_choice="none", regex=r"1\d:\d\d").content == "14:35"
