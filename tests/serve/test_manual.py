"""docs/serving.md: its Python runs against its own command, and its limits are the defaults."""

import re

import pytest

from tests.docs.test_pages import snippets, text_of
from tests.serve.running import Server
from warpnet.serve.settings import Settings

PAGE = "docs/serving.md"


@pytest.mark.hub
def test_the_first_example(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = re.search(r"^warpnet serve (.+)", text_of(PAGE), re.MULTILINE)[1].split()
    (snippet,) = snippets(PAGE)
    with Server(tmp_path, {}, *options) as server:
        exec(snippet.replace(":8000", f":{server.port}"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"\)  # (.+)", snippet)


def test_the_stated_limits():
    stated = re.findall(r"^\| `--([\w-]+)` \| ([\d,]+) ", text_of(PAGE), re.MULTILINE)
    assert len(stated) == 4
    assert stated == [(flag, f"{getattr(Settings(), flag.replace('-', '_')):,}") for flag, _ in stated]
