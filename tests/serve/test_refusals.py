"""Bad input gets a 4xx that names the cause, before any stream starts."""

import json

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
    "/v1/responses": {"model": "parrot", "input": "hi", "stream": True},
    "/tokenize": {"model": "parrot", "prompt": "a"},
    "/detokenize": {"model": "bert", "tokens": [7]},
}
EMBED, RERANK, CLASSIFY, COMPLETE, CHAT, RESPOND, TOKENIZE, DETOKENIZE = GOOD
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
    (EMBED, {"input": [2, -1, 3]}, "token id -1"),
    (EMBED, {"input": [2, 2**63 + 1, 3]}, "input 0"),
    (EMBED, {"input": [2, *[1] * 997, 3]}, "999 token ids"),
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
    (CHAT, {"echo": True}, "echo=true is not supported"),
    (COMPLETE, {"logprobs": 21}, "logprobs must be an integer from 0 to 20"),
    (COMPLETE, {"max_tokens": 0}, "or 0 with echo"),
    (COMPLETE, {"prompt": ["s"] * 5, "n": 128}, "640 replies and this server takes 512"),
    (COMPLETE, {"prompt": [[5] * 199] * 4, "n": 128, "echo": True, "logprobs": 20}, "this server gives 2,000,000"),
    (CHAT, {"top_logprobs": 1}, "only when logprobs is true"),
    (CHAT, {"logit_bias": {"1": 101}}, "a number from -100 to 100"),
    (CHAT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "up to 1,024 token ids"),
    (CHAT, {"logit_bias": {"64": 1}}, "not a token id from 0 to 63"),
    (CHAT, {"min_tokens": 3, "max_tokens": 2}, "at least 3 tokens and at most 2"),
    (CHAT, {"model": "llama"}, "llama cannot chat"),
    (CHAT, {"messages": []}, "messages must be"),
    (CHAT, {"messages": ["hi"]}, "message 0"),
    (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "assistant"}]}, "messages[0].content must be"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "messages[0].tool_calls must be"),
    (CHAT, {"messages": [{"role": "user", "content": PICTURE}]}, "text parts (images and other media are not"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 300}]}, "context is 200"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "only 'function' is supported"),
    (CHAT, {"tools": [{"name": f"f{index}"} for index in range(129)]}, "over the limit of 128"),
    (CHAT, {"tools": [{"name": "f"}], "tool_choice": {"function": {"name": "g"}}}, "a name from tools"),
    (CHAT, {"tool_choice": "required"}, "there are no tools"),
    (COMPLETE, {"tools": [{"name": "f"}]}, "tools="),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format must be"),
    (CHAT, {"n": 129}, "n must be an integer from 1 to 128"),
    (RESPOND, {"n": 2}, "n=2 is not supported"),
    (CHAT, {"frequency_penalty": 2.5}, "frequency_penalty must be a number from -2 to 2"),
    (CHAT, {"max_tokens": 0}, "max_tokens must be"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
    (CHAT, {"temperature": -1}, "temperature must be"),
    (CHAT, {"stop": ["a"] * 17}, "up to 16"),
    (CHAT, {"top_k": -2}, "top_k must be"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort must be"),
    (CHAT, {"typical_p": 0.5}, "typical_p=0.5 is not supported"),
    (EMBED, {"prompt_name": "other"}, "prompt_name must be one of query, document"),
    (CHAT, {"stream": "yes"}, "true or false"),
    (CHAT, {"stream": False, "stream_options": {"include_usage": True}}, "only when stream"),
    (RESPOND, {"input": None}, "input must be a string or a list of messages"),
    (RESPOND, {"input": ["hi"]}, "input 0 is"),
    (RESPOND, {"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type must be"),
    (RESPOND, {"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id must be"),
    (RESPOND, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text parts (images and other"),
    (RESPOND, {"input": HELLO * 2049}, "takes 2,048"),
    (RESPOND, {"input": "a" * 300}, "context is 200"),
    (RESPOND, {"previous_response_id": "resp_1"}, "send the whole conversation"),
    (RESPOND, {"conversation": "conv_1"}, "nothing is stored"),
    (RESPOND, {"store": True}, "store=true is not supported"),
    (RESPOND, {"truncation": "auto"}, 'truncation="auto"'),
    (RESPOND, {"tools": [{"name": "f", "a": json.loads("[" * 300 + "]" * 300)}]}, "nested less deeply"),
    (RESPOND, {"text": {"format": {"type": "json_schema"}}}, "text.format must be"),
    (RESPOND, {"reasoning": {"effort": "high"}}, "reasoning.effort must be"),
    (RESPOND, {"max_output_tokens": 1, "max_tokens": 2}, "max_output_tokens and max_tokens disagree"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt must be off"),
    (COMPLETE, {"continue_final_message": True}, "continue_final_message=true is not supported"),
    (RERANK, {"max_tokens_per_doc": 0}, "max_tokens_per_doc must be"),
    (TOKENIZE, {"prompt": None}, "send either prompt"),
    (TOKENIZE, {"messages": HELLO}, "or messages"),
    (TOKENIZE, {"prompt": ["a"]}, "prompt must be a string"),
    (TOKENIZE, {"continue_final_message": True}, "applies only to messages"),
    (TOKENIZE, {"model": "vit"}, "vit cannot tokenize"),
    (TOKENIZE, {"model": "no tokenizer"}, "tokenizer"),
    (TOKENIZE, {"model": "llama", "prompt": None, "messages": HELLO}, "no chat template"),
    (TOKENIZE, {"model": "bert", "prompt": None, "messages": HELLO}, "generate"),
    (DETOKENIZE, {"tokens": [7, "a"]}, "token 1 is"),
    (DETOKENIZE, {"tokens": [9999]}, "token id 9999"),
    (DETOKENIZE, {"tokens": [-1]}, "token id -1"),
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


@pytest.mark.parametrize("depth", [300, 1000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_a_deeply_nested_value_in_any_field(server, depth, opening, closing):
    for path, good in GOOD.items():
        for field in FIELDS:
            data = json.dumps(good | {field: "@"}).replace('"@"', f"{opening * depth}1{closing * depth}")
            answer = server.ask(path, data.encode())
            assert (answer.status, answer.body["error"]["type"]) == (400, "invalid_request_error"), field


@pytest.mark.parametrize(
    ("path", "change", "message", "param", "code"),
    [
        (EMBED, {"truncate": 1}, "truncate must be true or false, got 1", "truncate", "invalid_value"),
        (EMBED, {"model": 1}, "model must be a string, got 1", "model", "invalid_value"),
        (RERANK, {"query": None}, "query must be a string, and is missing", "query", "invalid_value"),
        (RERANK, {"top_n": 1.0}, "top_n must be an integer of at least 1, got 1.0", "top_n", "invalid_value"),
        (CHAT, {"min_p": "1"}, "min_p must be a number from 0 (off) to 1, got '1'", None, "invalid_value"),
        (
            CHAT,
            {"stream_options": {"other": 1}},
            "stream_options.other is not supported; the fields here are include_usage",
            "stream_options.other",
            "unsupported",
        ),
        (
            CHAT,
            {"messages": [*HELLO, {"role": "function", "content": "a", "function_call": "1"}]},
            'messages[1].role must be one of system, developer, user, assistant, tool, got "function"',
            "messages[1].role",
            "invalid_value",
        ),
    ],
)
def test_an_error_has_a_message_a_field_and_a_code(server, path, change, message, param, code):
    error = server.ask(path, GOOD[path] | change).body["error"]
    assert error == {"message": message, "type": "invalid_request_error", "param": param, "code": code}


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (COMPLETE, {"prompt": "a" * 300}),
        (COMPLETE, {"prompt": [5] * 300}),
        (COMPLETE, {"prompt": "a " * 2_000_000}),
        (CHAT, {"messages": HELLO * 100}),
        (RESPOND, {"input": "a" * 300}),
        (EMBED, {"input": "a " * 300, "truncate": False}),
        (EMBED, {"input": [2, *[7] * 999, 3]}),
    ],
    ids=range(7),
)
def test_an_overlong_input_has_the_code_that_clients_look_for(server, path, change):
    answer = server.ask(path, GOOD[path] | change)
    assert (answer.status, answer.body["error"]["code"]) == (400, "context_length_exceeded")


def test_documents_and_text_parts_may_have_keys_of_their_own(server):
    assert server.ask(RERANK, GOOD[RERANK] | {"documents": [{"text": "b", "id": 7}]}).status == 200
    content = [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]
    assert server.ask(CHAT, GOOD[CHAT] | {"messages": [{"role": "user", "content": content}]}).status == 200


def test_unknown_routes(server):
    assert (server.ask("/v1/moderations", {}).status, server.ask(EMBED).status) == (404, 405)
    assert "/v1/chat/completions" in server.ask("/v1/moderations", {}).message


FIELDS = """input query documents top_n top_k prompt messages dimensions encoding_format truncate stop seed temperature
top_p min_p repetition_penalty max_tokens stream_options ignore_eos chat_template_kwargs n tools instructions
response_format regex choices logit_bias logprobs top_logprobs min_tokens presence_penalty include
text reasoning max_output_tokens tokens max_tokens_per_doc continue_final_message""".split()  # noqa: SIM905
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
