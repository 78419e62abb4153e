"""A chat template that runs away ends with an error, and an ordinary one renders as in Jinja's own sandbox."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

import warpnet as wn
from tests.tasks.folders import TOKENIZER
from warpnet.tasks.text import sandbox

MESSAGES = [{"role": "user", "content": " a\tb\n"}, {"role": "assistant", "content": "c: 123456789"}]
FOREVER = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
DOUBLING = "{% set ns = namespace(x=START) %}{% for i in range(99) %}{% set ns.x = STEP %}{% endfor %}"


@pytest.mark.parametrize(
    "template",
    [
        FOREVER.replace("BODY", ""),
        "{% set kept %}" + FOREVER.replace("BODY", "x") + "{% endset %}",
        "{% set x = range(99999) | list %}{% for i in x %}{% for j in x if false %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
        "{% set x = range(99999) | list %}{{ x | reject('in', x) | list }}",
    ],
)
def test_time_is_limited(monkeypatch, template):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(sandbox.LimitError, match="ran for more than"):
        sandbox.render(template, {})


def test_a_search_that_could_not_be_interrupted_is_refused():
    assert sandbox.render("{{ ('a' * 10**6 + 'b').rsplit('a', 1)[1] }}", {}) == "b"
    with pytest.raises(sandbox.LimitError, match="searches a long text"):
        sandbox.render("{{ ('a' * 10**6).rsplit('a' * 5000 + 'b' + 'a' * 5000) }}", {})


@pytest.mark.parametrize(
    "template",
    [
        FOREVER.replace("BODY", "x" * 1000),
        *(DOUBLING.replace("START", "'a'").replace("STEP", step) for step in ("ns.x + ns.x", "ns.x ~ ns.x")),
        *(DOUBLING.replace("START", "[1]").replace("STEP", step) for step in ("[ns.x, ns.x]", "dict(a=ns.x, b=ns.x)")),
        DOUBLING.replace("START", "3").replace("STEP", "ns.x * ns.x"),
        "{{ 'a' * 10**9 }}",
        "{{ 10**9 * ['a'] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10**9) }}",
        "{{ ['a'] | map('indent', 10**9) | list }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '{:>999999999}'.format(1) }}",
        "{{ ('a' * 10**5).replace('a', 'b' * 10**4) }}",
        "{{ ('a' * 10**5) | join('b' * 10**4) }}",
        "{{ ('b' * 10**4).join('a' * 10**5) }}",
        "{{ [[1]] | tojson(indent=10**9) }}",
        "{{ [1] | batch(10**9, 0) | list }}",
    ],
    ids=lambda template: template[:110],
)
def test_memory_is_limited(template):
    tracemalloc.start()
    try:
        with pytest.raises(sandbox.LimitError, match="builds more than"):
            sandbox.render(template, {})
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages[::-1] %}{{ loop.index ~ '/' ~ loop.length ~ loop.last ~ loop.previtem }}{% endfor %}",
        "{% for key, value in messages[0] | items %}{{ key + '=' + value | trim }}{% else %}none{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x * 2.5 }}{% endfor %}",
        "{% set a, b = (1, 2) %}{{ a % b }} {{ '%s-%3d' % ('a', b) }} {{ '{}:{x}'.format(a, x=b) }} {{ b ** 3 }}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') | indent(2) }}",
        "{{ messages | join('+', attribute='role') }} {{ '-'.join(messages[1].content.split(' ')) }} {{ '=' * 3 }}",
        "{% macro m(x, y=1) %}<{{ x }}{{ caller() }}>{% endmacro %}{% call m(none) %}{{ nothing }}{% endcall %}",
        "{% filter upper %}{{ messages[0].content.replace('\\t', '  ') | replace('a', 'b') }}{% endfilter %}",
        "{% set x | trim %} a {% endset %}{{ {'k': x}.get('k') }} {{ x in ('a', 'b') }} {{ nothing | default(1) }}",
    ],
)
def test_the_limits_change_no_text(template):
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    assert sandbox.render(template, {"messages": MESSAGES}) == plain.render(messages=MESSAGES)


def test_the_limits_grow_with_the_messages():
    messages = [{"role": "user", "content": "a" * 10_000}] * 600
    template = "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim }}{% endfor %}"
    assert len(sandbox.render(template, {"messages": messages})) == 600 * 10_006


def test_the_error_names_the_file_and_spares_the_model(load_scripted, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    model = load_scripted({TOKENIZER: {"chat_template": FOREVER.replace("BODY", "")}})
    with pytest.raises(wn.CheckpointError, match=f"chat template in .*{TOKENIZER} cannot be run .it ran for more"):
        model.generate(MESSAGES)
    assert model.generate("g").text == "xENDyz"
