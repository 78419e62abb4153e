"""A constrained reply that ends is valid, whichever of the allowed tokens are drawn."""

import calendar
import gc
import json
import re
from collections import Counter
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import warpnet as wn
from tests.tasks.structured import puppet
from tests.tasks.structured.puppet import END, QUESTION, TIDE, TOOLS, parts, prepare, write

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

VOCABULARY = len(puppet.descriptions.byte_level()["model"]["vocab"]) + len(puppet.SPECIAL) + len(puppet.VISIBLE) + 3


def allowed(constraint, size=VOCABULARY):
    row = np.full(-(-size // 32), -1, np.int32)
    constraint.fill_mask(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))


def wander(model, seed, prompt=QUESTION, **options):
    """The reply of a model that draws any allowed token, and favours the few that close things."""
    reply, random = prepare(model, prompt, **options), np.random.default_rng(seed)
    request, size = reply.request, model.forward([0]).shape[1]
    closing = [*request.end_ids, *model.tokenize('"}]</think>[/THINK]<|end|><channel|>', special_tokens=False)]

    def draw():
        for _ in range(2000):
            tokens = allowed(request.constraint, size)
            assert tokens.max() < size
            weights = np.where(np.isin(tokens, closing), len(tokens) / 20 + 1, 1)
            yield (token := int(random.choice(tokens, p=weights / weights.sum())))
            request.constraint.advance(token)

    return write(reply, draw())


def accepts(model, text, **options):
    constraint = prepare(model, QUESTION, **options).request.constraint
    for token in model.tokenize(text + END):
        if token not in allowed(constraint):
            return False
        constraint.advance(token)
    return True


class Place(pydantic.BaseModel, extra="forbid"):
    kind: Literal["port", "<think>", "é"]
    near: list["Place"] = pydantic.Field(max_length=1)


@pytest.mark.parametrize("name", puppet.TEMPLATES)
def test_answers_are_valid(models, name):
    for seed in range(6):
        jsonschema.validate(json.loads(wander(models[name], seed, json_schema=TIDE).content), TIDE)
        Place.model_validate_json(wander(models[name], seed, json_schema=Place).content)
        assert re.fullmatch(r"[0-9]{2}/[a-c]+ ", wander(models[name], seed, regex=r"\d{2}/[a-c]+ ").content)
        choices = ["a", "ab", "", '🌞"\n', "<|end|>"]
        assert wander(models[name], seed, choices=choices).content in choices


@pytest.mark.parametrize("name", puppet.TEMPLATES)
def test_a_required_or_named_tool_is_called(models, name):
    called = set()
    for seed in range(12):
        reply = wander(models[name], seed, tools=TOOLS, tool_choice="required")
        assert (reply.finish_reason, reply.content) == ("tool_calls", "")
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, TIDE if call.name == "tide" else {"const": {}})
            called.add(call.name)
    assert called == {"tide", "get-time"}
    for choice in ("get-time", {"type": "function", "function": {"name": "get-time"}}):
        assert parts(wander(models[name], 0, tools=TOOLS, tool_choice=choice))[1:] == ("", [("get-time", {})])


@pytest.mark.parametrize(
    ("name", "start", "text", "accepted"),
    [
        ("qwen", "", "yes", True),
        ("qwen", "", "<think>\nNo?\n</think>\n\nyes", True),
        ("qwen", "", "<think>\nNo?\n</think>\n\nno", False),
        ("qwen", "", "<think>yes", False),
        ("qwen", "<think>\n", "No?</think>yes", True),
        ("qwen", "<think>\n", "yes", False),
        ("qwen", "<think>\n\n</think>\n\n", "<think></think>yes", False),
        ("plain", "", "<think></think>yes", False),
        ("mistral", "", "[THINK]No?[/THINK]yes", True),
        ("gemma", "", "<|channel>thought\nNo?<channel|>yes", True),
        ("gpt-oss", "", "<|channel|>analysis<|message|>?<|end|><|start|>assistant<|channel|>final<|message|>yes", True),
    ],
)
def test_the_constraint_begins_after_the_reasoning(models, name, start, text, accepted):
    assert accepts(models[name], text, choices=["yes"], template_variables={"start": start}) == accepted


def test_reasoning_may_have_markers_of_plain_text_or_the_checkpoints_own(load_puppet):
    assert accepts(load_puppet("qwen", added=[]), "<think>a</b></think>\nyes", choices=["yes"])
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {}}
    model = load_puppet("qwen", response_template={"start_anchor": "<|im_start|>assistant\n", "fields": fields})
    assert accepts(model, "<hm>a</hm>yes", choices=["yes"])
    reply = prepare(model, QUESTION, choices=["yes"])
    assert parts(write(reply, model.tokenize("<hm>a</hm>yes" + END))) == ("a", "yes", [])
    assert wander(model, 0, tools=TOOLS, tool_choice="tide").tool_calls[0].name == "tide"


def test_a_schema_leaves_room_for_calls_and_calls_may_repeat(models):
    model, call = models["qwen"], '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>'
    for text, accepted in (("1", True), (call, True), (f"{call}\n{call}", True), ("one", False)):
        assert accepts(model, text, tools=TOOLS, json_schema={"type": "integer"}) == accepted
    assert not accepts(model, f"{call}\n{call}", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert not accepts(model, f"{call}\n{call}", tools=TOOLS, tool_choice="get-time")
    assert not accepts(models["plain"], f"{call}\n{call}", tools=TOOLS, tool_choice="required")


STRICT = [{"name": "tide", "parameters": TIDE, "strict": True}, {"name": "get-time", "parameters": {"not": {}}}]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen", 'Let me see.\n<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>'),
        ("qwen", '<think>Hm.</think>\n\n<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>'),
        ("plain", 'Is 1 < 2? <tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>'),
        ("plain", '<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>'),
        ("llama", '{"name": "NAME", "parameters": VALUES}'),
        ("llama", '<|python_tag|>{"type": "function", "name": "NAME", "parameters": VALUES}'),
        ("mistral", "Wait.[TOOL_CALLS]NAME[ARGS]VALUES"),
        ("old mistral", '[TOOL_CALLS][{"name": "NAME", "arguments": VALUES}]'),
        ("gpt-oss", "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>VALUES"),
        ("gemma", "Wait.<|tool_call>call:NAMEVALUES<tool_call|>"),
    ],
)
def test_a_strict_tool_is_held_to_its_schema_and_the_rest_is_free(models, name, call):
    model, lead = models[name], "<|channel|>final<|message|>" if name == "gpt-oss" else ""
    for text in ("", "At <noon>,\n\n🌞 <tool ", '{"port": 1}'):
        assert accepts(model, lead + text, tools=STRICT)
        assert parts(puppet.say(model, lead + text + END, tools=STRICT)) == (None, text, [])
    cases = [("tide", {"port": "Oban"}, True), ("tide", {"port": 1}, False), ("get-time", {"any": 1}, True)]
    for tool, arguments, accepted in [*cases, ("tide", {}, False), ("moon", {}, False)]:
        text = call.replace("NAME", tool).replace("VALUES", json.dumps(arguments))
        assert accepts(model, text, tools=STRICT) == accepted
        if accepted:
            assert parts(puppet.say(model, text + END, tools=STRICT))[2] == [(tool, arguments)]


def test_a_strict_tool_is_refused_if_its_calls_cannot_be_constrained(load_puppet):
    fields = {"tool_calls": {"open": "<f>", "close": "</f>", "content": "json"}, "content": {}}
    model = load_puppet("{{ tools }}>", response_template={"start_anchor": ">", "fields": fields})
    with pytest.raises(wn.InputError, match="cannot constrain them"):
        prepare(model, QUESTION, tools=STRICT)


def test_a_stop_string_that_cuts_a_constrained_reply_does_not_pass_for_its_end(models):
    for stop, text, reason in (("z", "abc", "stop"), (END, "abc", "stop"), ("b", "a", "length"), ("cz", "abc", "stop")):
        reply = puppet.say(models["qwen"], "abc" + END, regex="abc", stop=stop)
        assert (reply.content, reply.finish_reason) == (text, reason)
    reply = puppet.say(models["gpt-oss"], "<|channel|>analysis<|message|>?<|end|>", regex="abc", stop="<|end|>")
    assert reply.finish_reason == "length"


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [0, -(2**62), 2**62 + 1], [2**63]),
        ({"type": "integer", "minimum": 2**60 + 1, "maximum": 2**62}, [2**61], [2**60]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, [-0.5, -0.001], ["-0", "-0.0", 0]),
        ({"type": "integer", "minimum": -3, "exclusiveMaximum": 0}, [-3, -1], ["-0", 0]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"type": "object", "propertyNames": {"type": "string"}, "minProperties": 1}, ['{"a": 1}'], [{}]),
        ({"const": {"format": "date", "uniqueItems": False}}, ['{"format": "date", "uniqueItems": false}'], [{}]),
        ({"format": "date"}, ['"0001-12-31"', '"2023-02-28"', 1], ['"0000-01-01"', '"2023-02-30"', '"2023-01"']),
        ({"format": "date-time"}, ['"2024-02-29T01:02:03Z"'], ['"2023-02-29T01:02:03Z"']),
    ],
)
def test_the_edges_of_a_schema_are_exact(models, schema, valid, invalid):
    assert [value for value in valid + invalid if accepts(models["qwen"], str(value), json_schema=schema)] == valid


def test_only_a_leap_year_has_29_february(models):
    for year in (*range(1996, 2030), *range(100, 2500, 100)):
        accepted = accepts(models["qwen"], f'"{year:04}-02-29"', json_schema={"type": "string", "format": "date"})
        assert accepted == calendar.isleap(year)


def test_white_space_is_bounded(models):
    for text, accepted in (('{"a": [1, 2],"b":null}', True), ('{"a":  1}', False), ("{}\n", False)):
        assert accepts(models["qwen"], text, json_schema={}) == accepted


def test_a_text_prompt_and_a_sentencepiece_vocabulary(parrot):
    for prompt in ("a", [{"role": "user", "content": "a"}]):
        texts = {wander(parrot, seed, prompt, choices=[" a b", "c🌞", "xEN"]).text for seed in range(20)}
        assert texts == {" a b", "c🌞", "xEN"}


def test_masks_made_together_are_those_made_alone_and_fail_alone(models):
    model, regex = models["qwen"], "abc[0-9]"
    together, alone = ([prepare(model, "?", regex=regex).request.constraint for _ in range(5)] for _ in range(2))
    for constraints in (together, alone):
        for constraint, text in zip(constraints, ["", "a", "ab", "abc", "b"], strict=True):
            for letter in text:
                constraint.advance(*model.tokenize(letter, special_tokens=False))
    masks, row = np.zeros((7, -(-VOCABULARY // 32)), np.int32), np.zeros(-(-VOCABULARY // 32), np.int32)
    errors = together[0].fill_masks(dict(enumerate(together, 1)), masks)
    assert list(errors) == [5] and isinstance(errors[5], wn.InputError) and not masks[[0, 6]].any()
    for constraint, found in zip(alone[:4], masks[1:], strict=False):
        constraint.fill_mask(row)
        assert row.any() and (row == found).all()


def test_replies_that_run_together_get_lexers_of_their_own_which_later_ones_reuse(models, monkeypatch):
    monkeypatch.setattr("warpnet.tasks.structured.constraint.cores", lambda: 4)
    monkeypatch.setattr("warpnet.tasks.structured.constraint._RECOMPILING_SECONDS", 1e6)

    def lexers(count):
        gc.collect()
        constraints = [prepare(models["qwen"], "?", regex="lexers?").request.constraint for _ in range(count)]
        assert all(models["qwen"].decode(allowed(constraint)).startswith("l") for constraint in constraints)
        return Counter(id(constraint._start) for constraint in constraints)

    assert lexers(1) == lexers(1)
    assert list(lexers(10).values()) == [2] * 5


def test_each_reply_has_its_own_place_and_a_wrong_token_is_an_error(models):
    model = models["qwen"]
    first, second = (prepare(model, "x", regex="[ab][cd]").request.constraint for _ in range(2))
    first.advance(*model.tokenize("a"))
    assert [model.decode(allowed(constraint)) for constraint in (first, second)] == ["cd", "ab"]
    second.advance(*model.tokenize("c"))
    with pytest.raises(wn.InputError, match="cannot be held to its constraint"):
        allowed(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, r'json_schema is not supported: .*"uniqueItems"\]$'),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "format": "postcode"}}, "Unknown format: postcode$"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf constraints are not supported$"),
        ({"json_schema": {"type": "string", "format": "uuid4"}}, "Unknown format: uuid4$"),
        ({"json_schema": {"properties": {"enum": {"enum": [2**60 + 1]}}}}, "enum is not supported with an integer"),
        ({"json_schema": {"items": {"const": {"id": [-(2**60)]}}}}, "const is not supported with an integer"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties is not supported"),
        ({"json_schema": {"minimum": 2**60 + 1, "maximum": 2**60 + 2, "type": "integer"}}, "Unsatisfiable"),
        ({"json_schema": {"name": "Tide", "schema": TIDE}}, "'name' but no keyword"),
        ({"json_schema": {"title": "Tide", "port": {"type": "string"}}}, "'port' but no keyword"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": json.loads('{"items":' * 300 + "{}" + "}" * 300)}, "json_schema is not supported"),
        ({"json_schema": {"enum": ["a" * 200_000]}}, "over the limit of 200,000"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"regex": "(?=a)"}, "regex is not supported: .*look-ahead"),
        ({"regex": "a" * 10_001}, "over the limit of 10,000"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": "[a&&b]", "template_variables": {"start": "<think></think>"}}, "not supported: no text"),
        ({"choices": []}, "is empty"),
        ({"choices": "ab"}, "list of texts"),
        ({"choices": ["\ud800"]}, "cannot be written as JSON"),
        ({"choices": ["a"], "regex": "a"}, "pass only one"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"not": {}}}]}, "the tool 'f' is not supported"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos could"),
        ({"tools": TOOLS, "tool_choice": "tide", "continue_final_message": True}, "breaks tool_choice"),
        (
            {"tools": [*TOOLS, {"name": "f", "parameters": {"not": {}}}], "tool_choice": "required"},
            "the schema of the tool 'f' is not supported: .*not",
        ),
    ],
    ids=range(28),
)
def test_refused_before_any_work(models, options, message):
    with pytest.raises(wn.InputError, match=message):
        prepare(models["qwen"], QUESTION, **options)
