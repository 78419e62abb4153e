"""`/openapi.json` is a valid document, and says what the routes really take and give."""

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from tests.serve.agent import TOOLS
from tests.serve.running import HELLO
from tests.serve.test_heads import EXAMPLES as HEAD_EXAMPLES

AUDIO_PATHS = "/v1/audio/transcriptions", "/v1/audio/translations"
EXAMPLES = {
    "/v1/embeddings": {"model": "bert", "input": ["a", "cat " * 500], "dimensions": 4},
    "/v1/chat/completions": {"model": "parrot", "messages": HELLO, "stop": "q", "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"model": "parrot", "prompt": [[1, 5]], "max_tokens": 1, "echo": True, "logprobs": 1},
    "/v1/responses": {"model": "parrot", "input": "hi", "instructions": "a", "max_output_tokens": 1},
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "return_documents": True},
    "/v2/rerank": {"query": "a", "documents": ["b"]},
    "/classify": {"model": "bert", "input": [["a", "b"], {"text": "c", "text_pair": "d"}]},
    "/tokenize": {"model": "parrot", "messages": HELLO, "return_token_strs": True},
    "/detokenize": {"model": "bert", "tokens": [2, 7]},
    "/embed": {"model": "bert", "inputs": "a"},
    "/rerank": {"query": "a", "texts": ["b"], "return_text": True},
    "/predict": {"model": "bert", "inputs": [["a"]]},
    **dict.fromkeys(("/v1/models", "/v1/models/{name}", "/info", "/health")),
}
AGENT_EXAMPLES = [
    (path, {"model": "agent", field: HELLO, **options})
    for path, field in (("/v1/chat/completions", "messages"), ("/v1/responses", "input"))
    for options in ({"tools": TOOLS}, {"response_format": {"type": "json_object"}})
]


@pytest.fixture(scope="module")
def document(server):
    """With every object closed, so that a field that it does not describe is an error."""
    found = server.ask("/openapi.json").body
    for schema in found["components"]["schemas"].values():
        schema.setdefault("additionalProperties", False)
    return found


def validate(value, part, document):
    jsonschema.validate(value, part["content"]["application/json"]["schema"] | {"components": document["components"]})


def test_it_is_valid_and_lists_every_route(document, strict):
    OpenAPI.model_validate(document)
    assert document["paths"].keys() == {*EXAMPLES, *HEAD_EXAMPLES, *AUDIO_PATHS, "/metrics"}
    assert "multipart/form-data" in document["paths"][AUDIO_PATHS[0]]["post"]["requestBody"]["content"]
    assert "text/event-stream" in document["paths"]["/v1/completions"]["post"]["responses"]["200"]["content"]
    assert "security" not in document["paths"]["/embed"]["post"]
    assert "security" in strict.ask("/openapi.json").body["paths"]["/embed"]["post"]


@pytest.mark.parametrize(("path", "body"), [*EXAMPLES.items(), *AGENT_EXAMPLES])
def test_requests_and_responses_fit_it(server, document, path, body):
    (operation,) = document["paths"][path].values()
    validate(server.ask(path.format(name="bert"), body).body, operation["responses"]["200"], document)
    if body:
        validate(body, operation["requestBody"], document)
        validate(server.ask(path, body | {"other": 1}).body, operation["responses"]["default"], document)
        with pytest.raises(jsonschema.ValidationError):
            validate(body | {"model": 1}, operation["requestBody"], document)
