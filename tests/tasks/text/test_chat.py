"""Chat templates render as they do in transformers, and cannot leave their sandbox."""

import time

import pytest

import warpnet as wn
from tests.tasks.folders import TOKENIZER, update_json
from tests.tasks.scripted import ids
from warpnet.checkpoint import Checkpoint
from warpnet.tasks.text.chat import ChatTemplate

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def render(tmp_path):
    def with_template(template, messages=MESSAGES, continues=False, **variables):
        update_json(tmp_path / TOKENIZER, {"chat_template": template})
        chat = ChatTemplate(Checkpoint(tmp_path), {"bos_token": "<s>"})
        return chat.render(messages, variables, 3, continue_final_message=continues)

    return with_template


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% for m in messages %}\n{{ m.role }}\n  {% endfor %}\n", "user\nassistant\n"),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "<é>"),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "<é>b"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ {'b': 1, 'a': 2} | tojson(indent=1, sort_keys=true) }}", '{\n "a": 2,\n "b": 1\n}'),
        ("{{ bos_token }}{{ pad_token }}{{ add_generation_prompt }} {{ tools is none }}", "<s>True True"),
    ],
)
def test_renders(render, template, expected):
    assert render(template) == expected


def test_the_date(render):
    assert render("{{ strftime_now('%Y') }}") == time.strftime("%Y")


def test_where_templates_come_from(render, tmp_path):
    listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    assert (render(listed), render(listed, tools=[{}]), render({"default": "named"})) == ("usual", "tools", "named")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools file")
    assert render("inline", tools=[]) == "tools file"
    with pytest.raises(wn.UnsupportedError, match="no default chat template"):
        render("inline")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert render("inline") == "file"


CALL = [{"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "tide"}}], "refusal": None}]


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}CALL{{ m.refusal }}",
        "{{ '' + m.content }}CALL",
        "{% if m.content is none %}CALL{% else %}{{ m.content }}{% endif %}",
        "{% if 'content' in m %}{{ m.content }}{% else %}CALL{% endif %}",
    ],
)
def test_a_call_without_content_reaches_the_prompt(render, body):
    template = "{% set m = messages[0] %}" + body.replace("CALL", "{{ m.tool_calls[0].function.name }}")
    assert render(template, CALL) == "tide"


@pytest.mark.parametrize("field", ["reasoning", "thinking", "reasoning_content"])
def test_reasoning_goes_by_each_of_its_names(render, field):
    message = {"role": "assistant", "content": "a", field: "b"}
    assert render("{{ messages[0].thinking }}{{ messages[0].reasoning_content }}", [message]) == "bb"


@pytest.mark.parametrize(
    ("key", "messages", "variables"),
    [("tools", MESSAGES, {"tools": [{}]}), ("documents", MESSAGES, {"documents": [{}]}), ("tool_calls", CALL, {})],
)
def test_what_a_template_never_uses_is_warned_of(render, key, messages, variables):
    with pytest.warns(wn.WarpNetWarning, match=f"never uses {key}"):
        render("{{ messages[0].content }}", messages, **variables)


@pytest.mark.parametrize(("content", "expected"), [("m.content", "[a][b "), ("m.content | trim", "[a][b")])
def test_continuing_the_final_message(render, content, expected):
    template = "{% for m in messages %}[{{ CONTENT }}]{% endfor %}{{ '[' if add_generation_prompt }}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b "}]
    assert render(template.replace("CONTENT", content), messages, continues=True) == expected
    assert messages[1]["content"] == "b "
    with pytest.raises(wn.InputError, match="changes or drops"):
        render("{{ messages[0].content }}", messages, continues=True)


def test_a_continued_reply_keeps_its_first_space(parrot):
    messages = [{"role": "assistant", "content": "b?"}]
    for options in ({"continue_final_message": True}, {"template_variables": {"continue_final_message": True}}):
        reply = parrot.generate(messages, **options)
        assert (reply.prompt_ids[-3:], reply.text) == (ids(":", "▁b", "?"), " a b")
    with pytest.raises(wn.InputError, match="add_generation_prompt"):
        parrot.generate(messages, continue_final_message=True, template_variables={"add_generation_prompt": True})


def test_arguments_that_no_template_reads_are_refused_or_warned_of(parrot):
    with pytest.raises(wn.InputError, match="holds 'chat_template'"):
        parrot.generate(MESSAGES, template_variables={"chat_template": "rag"})
    with pytest.warns(wn.WarpNetWarning, match="only a list of messages"):
        parrot.generate("g", template_variables={"tools": [{}]})


def test_text_parts_equal_the_plain_text(render):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render("{{ messages[0].content }}", [{"role": "user", "content": parts}]) == "ab"


def test_a_template_may_refuse_messages(render):
    with pytest.raises(wn.InputError, match=r"input 3 is refused by the chat template.*: roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.pop() }}",
        "{% if %}",
        7,
    ],
)
def test_an_unsafe_or_broken_template_names_its_file(render, template):
    with pytest.raises(wn.CheckpointError, match=TOKENIZER):
        render(template)


def test_a_template_reads_no_files(render):
    with pytest.raises(wn.WarpNetError, match="no loader"):
        render(f"{{% include '{TOKENIZER}' %}}")


def test_variables_reach_the_template(load_scripted):
    model = load_scripted({TOKENIZER: {"chat_template": "{{ bos_token }}{{ letter }}"}})
    assert model.generate(MESSAGES, template_variables={"letter": "g"}).prompt_ids == ids("<s>", "g")


def test_messages_need_a_template(load_scripted):
    model = load_scripted({TOKENIZER: {"chat_template": None}})
    assert (model.can_generate, model.can_chat) == (True, False)
    with pytest.raises(wn.UnsupportedError, match="has no chat template"):
        model.generate(MESSAGES)
