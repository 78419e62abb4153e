"""Each format's replies divide into reasoning, content and calls, whole or streamed."""

import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tasks.structured.puppet import END, QUESTION, TOOLS, parts, prepare, say, spelled, write

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

OBAN, TIME = ("tide", {"port": "Oban", "days": 2}), ("get-time", {})
ARGS = '{"port": "Oban", "days": 2}'
CALL = f'<tool_call>\n{{"name": "tide", "arguments": {ARGS}}}\n</tool_call>'
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
XML_END = "</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

REPLIES = [
    ("qwen", " At noon.\n", (None, " At noon.\n", [])),
    ("qwen", "<think>\nHm.\n</think>\n\nAt noon.", ("Hm.", "At noon.", [])),
    ("qwen", "<think>\n\n</think>\n\nAt <think> noon.", (None, "At <think> noon.", [])),
    ("qwen", f"<think>{CALL}</think>", (CALL, "", [])),
    ("qwen", f'Wait.\n\n{CALL}\n<tool_call>{{"name": "get-time"}}</tool_call>\n', (None, "Wait.", [OBAN, TIME])),
    ("qwen", f"One {CALL}two", (None, "One two", [OBAN])),
    ("qwen", CALL.removesuffix("</tool_call>"), (None, "", [OBAN])),
    ("qwen", '<tool_call>{"name": "get-time", "arguments": "{}"}</tool_call>', (None, "", [TIME])),
    ("qwen", f"Wait.\n{XML}{XML_END}\n<tool_call>\n<function=get-time>\n{XML_END}", (None, "Wait.", [OBAN, TIME])),
    ("plain", f"<think>Hm.</think> {CALL}", ("Hm.", "", [OBAN])),
    ("plain", CALL.replace("Oban", "</tool_call>"), (None, "", [("tide", {"port": "</tool_call>", "days": 2})])),
    ("llama", f'{{"name": "tide", "parameters": {ARGS}}}', (None, "", [OBAN])),
    (
        "llama",
        f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {ARGS}}}; {{"name": "get-time"}}',
        (None, "", [OBAN, TIME]),
    ),
    ("llama", '{"name": "Ada", "age": 36}', (None, '{"name": "Ada", "age": 36}', [])),
    ("llama", 'Try {"name": "get-time"}', (None, 'Try {"name": "get-time"}', [])),
    (
        "old mistral",
        f'[TOOL_CALLS] [{{"name": "tide", "arguments": {ARGS}, "id": "a"}}, {{"name": "get-time"}}]',
        (None, "", [OBAN, TIME]),
    ),
    (
        "mistral",
        f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]tide[ARGS]{ARGS}[TOOL_CALLS]get-time[CALL_ID]a1[ARGS]{{}}",
        ("Hm.", "Wait.", [OBAN, TIME]),
    ),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>At noon.<|return|>", ("Hm.", "At noon.", [])),
    (
        "gpt-oss",
        f"{ANALYSIS}<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGS}<|call|>",
        ("Hm.", "", [OBAN]),
    ),
    (
        "gpt-oss",
        "<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant to=functions.get-time<|channel|>commentary json<|message|>{}<|call|>",
        (None, "Wait.", [TIME]),
    ),
    (
        "gemma",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:tide{port:<|"|>Oban<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:get-time{}<tool_call|>",
        ("Hm.", "", [OBAN, TIME]),
    ),
    (
        "gemma",
        '<|tool_call>call:tide{port:<|"|>a "b", c:\\<|"|>,more:{x:[true,<|"|><|"|>]}}<tool_call|>',
        (None, "", [("tide", {"port": 'a "b", c:\\', "more": {"x": [True, ""]}})]),
    ),
]


@pytest.mark.parametrize(("name", "text", "expected"), REPLIES)
def test_replies_are_divided(models, name, text, expected):
    reply = say(models[name], text + END, tools=TOOLS)
    assert parts(reply) == expected
    assert reply.text == models[name].decode(reply.token_ids)
    assert reply.finish_reason == ("tool_calls" if expected[2] else "stop")
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in reply.tool_calls)


@pytest.mark.parametrize(
    "text",
    [
        CALL.replace("2}", "2"),
        CALL.replace("tide", "unknown"),
        CALL.replace("2}", "NaN}"),
        CALL.replace("Oban", "\\ud800"),
        CALL.replace(ARGS, "[1]"),
        CALL.replace("arguments", "args"),
        CALL.replace(ARGS, "[" * 2000),
        "<tool_call></tool_call>",
        XML,
        f"{XML}<parameter=metric>\ntrue{XML_END}",
    ],
    ids=range(10),
)
def test_a_malformed_call_stays_in_the_content(models, text):
    reply = say(models["qwen"], f"Wait. {text}{END}", tools=TOOLS)
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (f"Wait. {text}", [], "stop")


def test_a_cut_reply_says_so(models):
    reply = say(models["qwen"], f"{CALL}\n{XML}", tools=TOOLS)
    assert (parts(reply), reply.finish_reason) == ((None, XML, [OBAN]), "length")
    assert parts(say(models["qwen"], "<think>\nHm")) == ("Hm", "", [])


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_is_content(models, options):
    assert parts(say(models["qwen"], CALL + END, **options)) == (None, CALL, [])


def test_a_text_prompt_has_only_content(models):
    assert parts(say(models["qwen"], "<think>a</think>b", prompt="x")) == (None, "<think>a</think>b", [])


def test_only_the_first_call_is_kept_on_request(models):
    assert parts(say(models["qwen"], CALL * 2 + END, tools=TOOLS, parallel_tool_calls=False)) == (None, "", [OBAN])


@pytest.mark.parametrize(
    ("name", "text"), [(name, text) for name, text, _ in REPLIES if name not in ("plain", "llama")]
)
def test_ordinary_tokens_that_spell_a_marker_are_text(models, name, text):
    model = models[name]
    assert parts(say(model, spelled(model, text) + model.tokenize(END), tools=TOOLS)) == (None, text, [])


def test_an_argument_may_spell_a_marker(models):
    model = models["gemma"]
    tokens = model.tokenize('<|tool_call>call:tide{port:<|"|>') + spelled(model, '<|"|><tool_call|>')
    reply = say(model, tokens + model.tokenize('<|"|>}<tool_call|>'), tools=TOOLS)
    assert reply.tool_calls[0].arguments == {"port": '<|"|><tool_call|>'}


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("<think>\n", "Hm.\n</think>\n\nNoon.", ("Hm.", "Noon.", [])),
        ("<think>\n\n</think>\n\n", "Noon.", (None, "Noon.", [])),
        ("<think>It is", " late.</think>", (" late.", "", [])),
        ("At\n", " noon <", (None, " noon <", [])),
        ("At <tool", "s", (None, "s", [])),
        (CALL[:30], CALL[30:], (None, "", [OBAN])),
        (CALL, "Done.", (None, "Done.", [])),
    ],
)
def test_the_prompt_may_begin_the_turn(models, start, text, expected):
    assert parts(say(models["qwen"], text + END, tools=TOOLS, template_variables={"start": start})) == expected


def test_a_users_words_open_nothing(models):
    prompt = [{"role": "user", "content": "<think><tool_call>"}]
    for name in ("qwen", "plain"):
        assert parts(say(models[name], "Noon." + END, prompt, tools=TOOLS)) == (None, "Noon.", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "  a\n", "  a\n"),
        ({}, "1", "1"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "boolean"}, "True", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/list"}, '[1, "a"]', [1, "a"]),
    ],
)
def test_the_schema_types_a_value_in_tags(models, schema, text, value):
    definitions = {"list": {"anyOf": [{"type": "array"}, {"$ref": "#/$defs/list"}]}}
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}, "$defs": definitions}}]
    reply = say(models["qwen"], f"<tool_call><function=f><parameter=x>\n{text}\n</parameter>{XML_END}", tools=tools)
    assert repr(reply.tool_calls[0].arguments) == repr({"x": value})


def test_nothing_after_a_stop_string_is_read(models):
    assert parts(say(models["qwen"], f"One, two{CALL}", tools=TOOLS, stop=", t")) == (None, "One", [])
    assert parts(say(models["qwen"], CALL + "x", tools=TOOLS, stop="</tool_call>")) == (None, "", [OBAN])
    assert parts(say(models["mistral"], "[THINK]a[/THINK]bc", stop="abd")) == ("a", "bc", [])


def test_deltas_come_as_soon_as_they_are_certain(models):
    model, deltas, seen = models["qwen"], [], []
    request = prepare(model, QUESTION, deltas.append, tools=TOOLS).request
    for text in ("<think>\nHm", ".\n</think>\n\nAt", " \n", CALL, "\n<tool_call>"):
        for token in model.tokenize(text):
            request.on_token(token)
        seen.append("".join(delta.reasoning + delta.content + "@" * bool(delta.tool_call) for delta in deltas))
    assert seen == ["Hm", "Hm.At", "Hm.At", "Hm.At", "Hm.At@"]


def test_the_work_grows_as_the_reply_does(models):
    model = models["qwen"]

    def seconds(size):
        tokens, started = model.tokenize(f"{'ab ' * size}{CALL.replace('Oban', 'cd ' * size)}"), time.thread_time()
        write(prepare(model, QUESTION, id, tools=TOOLS), tokens)
        return time.thread_time() - started

    assert seconds(8000) < 3 * 16 * seconds(500)


@settings(max_examples=400)
@given(st.sampled_from(REPLIES), st.data())
def test_any_damaged_reply_streams_as_it_parses_whole(models, example, data):
    """Pieces are dropped, repeated, swapped in or spelled out, and `say` compares the two ways of reading."""
    model = models[example[0]]
    pieces = re.findall(r"<[^<>]*>|\[/?[A-Z_]+\]|\w+|.", example[1], re.DOTALL)
    for _ in range(data.draw(st.integers(0, 4))):
        start = data.draw(st.integers(0, len(pieces)))
        extra = st.sampled_from([*pieces, " ", "\n", "🌞", '"'])
        pieces[start : start + data.draw(st.integers(0, 3))] = data.draw(st.lists(extra, max_size=3))
    in_letters = data.draw(st.sets(st.integers(0, len(pieces)), max_size=2))
    tokens = [
        token
        for place, piece in enumerate([*pieces, data.draw(st.sampled_from([END, "x"]))])
        for token in (spelled(model, piece) if place in in_letters else model.tokenize(piece))
    ]
    reply = say(model, tokens, tools=TOOLS, stop=data.draw(st.sampled_from([None, "an", "}\n<"])))
    assert len(reply.content) + len(reply.reasoning or "") <= len(reply.text) + 4
    assert "\udfff" not in reply.content
