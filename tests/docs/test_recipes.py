"""Each recipe in docs/recipes.md runs by itself, on the models that it names, and gives what it promises."""

import re
import shlex

import pytest

from tests.docs.test_pages import run_snippets, snippets_in, text_of
from tests.serve.running import HELLO, Server

pytestmark = pytest.mark.hub
RECIPES = dict(section.split("\n", 1) for section in text_of("docs/recipes.md").split("\n## ")[1:])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return lambda title, port=8000: run_snippets(snippets_in(RECIPES[title].replace(":8000", f":{port}")), capsys)


def serve_options(title):
    return shlex.split(re.search(r"^warpnet serve (.+)", RECIPES[title], re.MULTILINE)[1])


def test_search_and_rag(run):
    assert "three weeks" in run("Search and RAG")["answer"]


def test_an_agent(run):
    assert run("An agent")["messages"][-1]["role"] == "assistant"


def test_extraction(run):
    assert [record["name"] for record in run("Extraction")["records"]] == ["Maria Gonzalez", "Tom Baker"]


def test_evaluation(run):
    names = run("Evaluation")
    assert names["accuracy"] == 1
    assert 5 < names["perplexity"] < 200


def test_serving_with_langchain(run, tmp_path):
    with Server(tmp_path, {}, *serve_options("Serving with LangChain")) as server:
        assert run("Serving with LangChain", server.port)["llm"].model_name == "chat"


def test_deployment(run, tmp_path, monkeypatch):
    """The server stays on loopback here."""
    run("Deployment")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    changed = {"chat=chat-int8": f"chat={tmp_path / 'chat-int8'}", "0.0.0.0": "127.0.0.1"}
    options = [changed.get(word, word) for word in serve_options("Deployment")]
    with Server(tmp_path, {}, *options, key="change-me") as server:
        assert (
            server.client.chat.completions.create(model="chat", messages=HELLO, max_tokens=3).choices[0].message.content
        )
