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
    def with_template(template, messages=MESSAGES, **variables):
        update_json(tmp_path / TOKENIZER, {"chat_template": template, "bos_token": "<s>", "pad_token": None})
        return ChatTemplate(Checkpoint(tmp_path)).render(messages, variables, 3)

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


def test_where_templates_and_tokens_come_from(render, tmp_path):
    listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    assert (render(listed), render(listed, tools=[{}])) == ("usual", "tools")
    update_json(tmp_path / "special_tokens_map.json", {"bos_token": "old", "eos_token": {"content": "</s>"}})
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}file{{ eos_token }}")
    assert render("inline") == "<s>file</s>"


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
