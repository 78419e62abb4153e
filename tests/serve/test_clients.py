"""Agents' and extractors' own clients, unchanged, against a server."""

import json

import openai
import pytest
from huggingface_hub import InferenceClient
from pydantic import BaseModel

from tests.serve.agent import ANSWER, ARGUMENTS, QUESTION, TIDE, TOOLS
from tests.serve.running import Server


class Tide(BaseModel):
    port: str
    days: int


EXPECTED = Tide(**ARGUMENTS[0])


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def langchain():
    return pytest.importorskip("langchain_openai")


def address(server):
    return {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0}


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's own, as it sends `parsed` back
def test_openai_parses_a_reply(server):
    completions = server.client.chat.completions
    message = completions.parse(model="agent", messages=QUESTION, response_format=Tide).choices[0].message
    assert message.parsed == EXPECTED
    again = completions.parse(model="agent", messages=[*QUESTION, message, *QUESTION], response_format=Tide)
    assert again.choices[0].message.parsed == EXPECTED
    assert server.client.responses.parse(model="agent", input=QUESTION, text_format=Tide).output_parsed == EXPECTED


def test_openai_parses_a_call(server):
    tools, completions = [openai.pydantic_function_tool(Tide, name="tide")], server.client.chat.completions
    message = completions.parse(model="agent", messages=QUESTION, tools=tools).choices[0].message
    assert [call.function.parsed_arguments for call in message.tool_calls] == [Tide(**given) for given in ARGUMENTS]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    answer = completions.parse(model="agent", messages=[*QUESTION, message, result], tools=tools)
    assert answer.choices[0].message.content == ANSWER


@pytest.mark.parametrize("streaming", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain_binds_tools(server, langchain, streaming, responses):
    from langchain_core.tools import tool

    @tool
    def tide(port: str, days: int) -> str:
        """The times of tides."""
        return "noon"

    model = langchain.ChatOpenAI(model="agent", streaming=streaming, use_responses_api=responses, **address(server))
    model = model.bind_tools([tide])
    first = model.invoke(QUESTION)
    assert [(call["name"], call["args"]) for call in first.tool_calls] == [("tide", given) for given in ARGUMENTS]
    assert model.invoke([*QUESTION, first, *map(tide.invoke, first.tool_calls)]).text == ANSWER


@pytest.mark.parametrize("method", ["json_schema", "json_mode", "function_calling"])
def test_langchain_gets_structured_output(server, langchain, method):
    class tide(Tide):  # the name that the model calls
        pass

    model = langchain.ChatOpenAI(model="agent", **address(server)).with_structured_output(tide, method=method)
    assert model.invoke(QUESTION).model_dump() == ARGUMENTS[0]


def test_langchain_s_embeddings_are_told_what_to_change(server, library, langchain, monkeypatch):
    import tiktoken

    ranks = {bytes([byte]): byte % 20 * 256 + byte for byte in range(256)} | {b"a": 7}
    encoding = tiktoken.Encoding("local", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    for name in ("encoding_for_model", "get_encoding"):  # which would download OpenAI's vocabulary
        monkeypatch.setattr(tiktoken, name, lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain.OpenAIEmbeddings(model="bert", **address(server)).embed_query("a")
    embeddings = langchain.OpenAIEmbeddings(model="bert", check_embedding_ctx_length=False, **address(server))
    assert embeddings.embed_query("a") == pytest.approx(library["bert"].embed("a"), abs=1e-5)


def test_the_hub_s_inference_client(server):
    def create(messages=QUESTION, **options):
        client = InferenceClient(base_url=f"{server.url}/v1", api_key="none")
        return client.chat_completion(messages, model="agent", **options)

    message = create(tools=TOOLS, tool_choice="auto").choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    assert create([*QUESTION, message, result], tools=TOOLS).choices[0].message.content == ANSWER
    deltas = [chunk.choices[0].delta for chunk in create(tools=TOOLS, stream=True)]
    assert [json.loads(call.function.arguments) for delta in deltas for call in delta.tool_calls or ()] == ARGUMENTS
    form = {"type": "json_schema", "json_schema": {"name": "Tide", "schema": TIDE, "strict": True}}
    choice = create(response_format=form, logprobs=True, top_logprobs=2).choices[0]
    assert (json.loads(choice.message.content), len(choice.logprobs.content[0].top_logprobs)) == (ARGUMENTS[0], 2)


def test_the_hub_s_inference_client_names_no_model(server, tmp_path, paths):
    with Server(tmp_path, {"agent": paths["agent"], "bert": paths["bert"]}) as lone:
        for url in (lone.url, f"{server.url}/models/agent"):
            client = InferenceClient(base_url=url, api_key="none")
            reply = client.chat_completion(QUESTION, response_format={"type": "json", "value": TIDE})
            assert (reply.model, json.loads(reply.choices[0].message.content)) == ("agent", ARGUMENTS[0])
    assert server.ask("/models/org/ranker/v1/rerank", {"query": "a", "documents": ["b"]}).body["model"] == "org/ranker"


def test_a_strict_tool_with_a_stop_string(server):
    tools = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for choice in ("auto", "required"):
        reply = server.client.chat.completions.parse(
            model="agent", messages=QUESTION, tools=tools, tool_choice=choice, stop=["Observation:"]
        ).choices[0]
        assert [call.function.parsed_arguments for call in reply.message.tool_calls] == ARGUMENTS
        assert reply.finish_reason == "tool_calls"
