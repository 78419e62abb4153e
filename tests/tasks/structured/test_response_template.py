"""A checkpoint's own `response_template`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.tasks.structured.puppet import END, TOOLS, parts, say
from warpnet.tasks.structured import response_template

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

OBAN = ("tide", {"port": "Oban", "days": 2})
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def template(**fields):
    return {"defaults": {"role": "assistant"}, "start_anchor": "<|im_start|>assistant\n", "fields": fields}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {"open": "<do>", "content": "json", "transform": {"type": "function", "function": "{content.call}"}},
            '<do>{"call": {"name": "tide", "arguments": {"port": "Oban", "days": "2"}}}',
        ),
        (
            {
                "open": ["<do>", "<do>>"],
                "content": "json",
                "transform_each": True,
                "transform": {"function": {"name": "{tool}", "arguments": "{given}"}},
            },
            '<do>>[{"tool": "tide", "given": {"port": "Oban", "days": 2}}]',
        ),
        (
            {"open_pattern": r"<do (?P<name>\w+).*?>", "content": "kv-lines", "transform": NAMED},
            "<do tide now>port: Oban\ndays: 2\n",
        ),
        ({"open": "<do>", "content": "python-call-list"}, "<do>[tide(port='Oban', days=2)]"),
        (
            {
                "open_pattern": r"<do (?P<name>\w+)>",
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<(?P<key>\w+)(?P<kind> json)?>(?P<value>.*?)</>",
                    "value_parser_by": {"group": "kind", "parsers": {" json": {"name": "json"}}},
                },
                "transform": NAMED,
            },
            '<do tide><port json>"Oban"</><days>2</>',
        ),
    ],
)
def test_each_type_of_content(load_puppet, field, text):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close_pattern": r"\s*<\|(im_end|end)\|>"}}
    own = template(tool_calls=field | {"close": "</do>", "repeats": True}, **fields)
    model = load_puppet("qwen", response_template=own)
    assert parts(say(model, f"<hm>a</hm> b {text}</do><|im_end|>", tools=TOOLS)) == ("a", "b", [OBAN])


def test_content_may_have_markers_and_a_call_may_close_at_the_end_token(load_puppet):
    calls = {"open_pattern": r'\{"name": "(?P<name>\w+)", "with": ', "close": "}<|eot_id|>", "content": "json"}
    own = template(content={"open": "<a>", "close": "</a>"}, tool_calls=calls | {"transform": NAMED})
    model = load_puppet("qwen", response_template=own)
    text = 'x<a>Wait.</a>y{"name": "tide", "with": {"port": "Oban", "days": 2}}<|eot_id|>'
    assert parts(say(model, text, tools=TOOLS)) == (None, "Wait.", [OBAN])


@pytest.mark.parametrize(
    ("own", "named"),
    [
        (template(citations={"open": "<c>"}), "citations"),
        (template(content={"colour": 1}), "colour"),
        (template(content={"open_pattern": "("}), "open_pattern"),
        (template(content={}, thinking={}), "fields"),
        (template(tool_calls={"open": "a", "content": "yaml"}), "yaml"),
        (template(content={}) | {"version": 2}, "version"),
        ("text", "response_template"),
    ],
)
def test_a_template_that_cannot_be_followed_is_named(load_puppet, own, named):
    model = load_puppet("qwen", response_template=own)
    with pytest.warns(wn.WarpNetWarning, match=f"{named}.*without that template"):
        assert parts(say(model, "<think>a</think>b")) == ("a", "b", [])


def test_a_runaway_pattern_is_an_error(load_puppet, monkeypatch):
    monkeypatch.setattr(response_template, "PATTERN_SECONDS", 0.05)
    model = load_puppet("qwen", response_template=template(thinking={"open_pattern": r"(a|aa)+\1b"}))
    with pytest.raises(wn.CheckpointError, match="response_template takes too long"):
        say(model, "a" * 80 + "cb" + END)


@pytest.fixture(scope="module")
def awkward(load_puppet):
    """Models whose markers may be empty, look ahead, grow, or depend on the end of the reply."""
    pairs = [("^", "b"), ("(?:^|a+)", "(?=b)"), ("a(?:b+c)?", "c|$"), (r"(?=ab)", r"(?=a)"), (r"a.*?c", r"\s*b\b")]
    pairs += [(r"(?<=b)c*", r"\n\Z"), ("a(?!b)", "(?<!a)c")]
    fields = [{"open_pattern": opening, "close_pattern": closing} for opening, closing in pairs]
    content = {"close_pattern": r"cc\s*|$"}
    return [load_puppet("qwen", response_template=template(thinking=field, content=content)) for field in fields]


@settings(max_examples=500)
@given(st.text("abc \n", min_size=1, max_size=12), st.data())
def test_any_pattern_streams_as_it_parses_whole(awkward, text, data):
    reply = say(data.draw(st.sampled_from(awkward)), text)
    assert len(reply.content) + len(reply.reasoning or "") <= len(text)
