"""Bad input gets a 4xx that names the cause, before any stream starts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serve.running import HELLO

GOOD = {
    "/v1/embeddings": {"model": "bert", "input": "a"},
    "/v1/rerank": {"model": "org/ranker", "query": "a", "documents": ["b"]},
    "/classify": {"model": "bert", "input": "a"},
    "/v1/completions": {"model": "parrot", "prompt": "s", "stream": True},
    "/v1/chat/completions": {"model": "parrot", "messages": HELLO, "stream": True},
}
EMBED, RERANK, CLASSIFY, COMPLETE, CHAT = GOOD
PICTURE = [{"type": "image_url", "image_url": {"url": "cat.png"}}]
BAD = [
    (EMBED, {"input": ""}, "input 0 is an empty string"),
    (EMBED, {"input": ["a", ""]}, "input 1 is an empty string"),
    (EMBED, {"input": []}, "input must be"),
    (EMBED, {"input": None}, "is missing"),
    (EMBED, {"input": ["a", 1]}, "input 1 is 1"),
    (EMBED, {"input": [["a", "b"]]}, "input 0"),
    (EMBED, {"input": [[1], []]}, "input 1"),
    (EMBED, {"input": [1, True]}, "integer token ids"),
    (EMBED, {"input": [1, 2.5]}, "integer token ids"),
    (EMBED, {"input": [-1]}, "token id -1"),
    (EMBED, {"input": [2**63 + 1]}, "input 0"),
    (EMBED, {"input": [1] * 999}, "999 token ids"),
    (EMBED, {"input": ["a"] * 2049}, "takes 2,048"),
    (EMBED, {"input": "\ud800"}, "surrogate"),
    (EMBED, {"dimensions": 0}, "from 1 to 64"),
    (EMBED, {"dimensions": 65}, "from 1 to 64"),
    (EMBED, {"dimensions": "8"}, "from 1 to 64"),
    (EMBED, {"encoding_format": "int8"}, "one of float, base64"),
    (EMBED, {"inputs": "a"}, "inputs is not supported"),
    (EMBED, {"model": None}, "model is missing"),
    (EMBED, {"model": "no tokenizer"}, "tokenizer"),
    (RERANK, {"model": "bert"}, "bert cannot rerank"),
    (RERANK, {"documents": "b"}, "documents must be"),
    (RERANK, {"documents": ["b", {"title": "c"}]}, "document 1"),
    (RERANK, {"query": ""}, "query must be"),
    (RERANK, {"top_n": 0}, "top_n must be"),
    (CLASSIFY, {"model": "parrot"}, "parrot cannot classify"),
    (CLASSIFY, {"input": [["a", "b", "c"]]}, "or a pair"),
    (COMPLETE, {"prompt": "a" * 300}, "context is 200"),
    (COMPLETE, {"prompt": ["s", "a" * 3000]}, "input 1 has 3,001 tokens"),
    (COMPLETE, {"prompt": [64]}, "token id 64"),
    (COMPLETE, {"prompt": HELLO}, "input 0"),
    (COMPLETE, {"model": "bert"}, "bert cannot generate"),
    (COMPLETE, {"model": "no tokenizer", "prompt": [1], "stream": False}, "tokenizer"),
    (COMPLETE, {"echo": True}, "echo=true is not supported"),
    (COMPLETE, {"logprobs": 0}, "logprobs=0 is not supported"),
    (CHAT, {"model": "llama"}, "llama cannot chat"),
    (CHAT, {"messages": []}, "messages must be"),
    (CHAT, {"messages": ["hi"]}, "message 0"),
    (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": PICTURE}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 300}]}, "context is 200"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools="),
    (CHAT, {"response_format": {"type": "json_object"}}, "response_format="),
    (CHAT, {"n": 2}, "n=2 is not supported"),
    (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty=0.5"),
    (CHAT, {"max_tokens": 0}, "max_tokens must be"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
    (CHAT, {"temperature": -1}, "temperature must be"),
    (CHAT, {"stop": ["a"] * 17}, "up to 16"),
    (CHAT, {"stop": ""}, "empty text"),
    (CHAT, {"stream": "yes"}, "true or false"),
    (CHAT, {"stream": False, "stream_options": {"include_usage": True}}, "only when stream"),
]


@pytest.mark.parametrize(("path", "change", "words"), BAD, ids=[words for *_, words in BAD])
def test_bad_fields(server, path, change, words):
    answer = server.ask(path, GOOD[path] | change)
    assert (answer.status, answer.body["error"]["type"]) == (400, "invalid_request_error")
    assert words in answer.message


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b'{"input": NaN}', b'{"input": "\xff"}', b"[" * 5000], ids=len)
@pytest.mark.parametrize("path", [EMBED, "/dashboard/move"])
def test_bad_json(server, path, data):
    answer = server.ask(path, data)
    assert (answer.status, answer.body["error"]["code"]) == (400, "invalid_json")


def test_a_deep_value(server):
    assert server.ask(EMBED, b'{"model": "bert", "input": ' + b"[" * 900 + b"]" * 900 + b"}").status == 400


def test_unknown_routes(server):
    assert (server.ask("/v1/responses", {}).status, server.ask(EMBED).status) == (404, 405)
    assert "/v1/chat/completions" in server.ask("/v1/responses", {}).message


FIELDS = """input query documents top_n top_k prompt messages dimensions encoding_format truncate stop seed temperature
top_p min_p repetition_penalty max_tokens stream_options ignore_eos chat_template_kwargs n tools""".split()  # noqa: SIM905
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "text_pair", "type", "include_usage"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(st.sampled_from(list(GOOD)), st.data(), VALUES)
def test_no_value_gives_a_5xx(server, path, data, value):
    field = data.draw(st.sampled_from(list(GOOD[path])) | st.sampled_from(FIELDS))
    assert server.ask(path, GOOD[path] | {field: value}).status in (200, 400, 404)
