"""docs/serving.md: its examples run against its own command, and its limits are the defaults."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from tests.docs.test_pages import snippets, text_of
from tests.serve.running import Server
from warpnet.serve.settings import Settings

PAGE = "docs/serving.md"


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    options = re.search(r"^warpnet serve (.+)", text_of(PAGE), re.MULTILINE)[1].split()
    with Server(tmp_path_factory.mktemp("manual"), {}, *options) as server:
        yield server


@pytest.mark.hub
def test_the_first_example(documented, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (snippet,) = snippets(PAGE)
    exec(snippet.replace(":8000", f":{documented.port}"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"\)  # (.+)", snippet)


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_every_curl_example(documented):
    def run(line):
        command = [*shlex.split(line.replace(":8000", f":{documented.port}")), "--noproxy", "*", "--fail"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    ranked, labelled, moved = map(run, re.findall(r"^curl .+", text_of(PAGE), re.MULTILINE))
    assert [result["index"] for result in ranked["results"]] == [1, 0]
    assert [item["label"] for item in labelled["data"]] == ["POSITIVE", "NEGATIVE"]
    assert (moved["id"], moved["device"]) == ("chat", "cpu")


def test_the_stated_limits():
    stated = re.findall(r"^\| `--([\w-]+)` \| ([\d,]+) ", text_of(PAGE), re.MULTILINE)
    assert len(stated) == 5
    assert stated == [(flag, f"{getattr(Settings(), flag.replace('-', '_')):,}") for flag, _ in stated]
