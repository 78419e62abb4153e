"""Every route, field and flag of `warpnet serve`, against a real server on loopback."""

import base64
import http.client
import io
import json
import re
import subprocess
from contextlib import closing, contextmanager

import numpy as np
from PIL import Image

from tests.compatibility.program.commands import COMMAND, environment
from tests.compatibility.program.models import CHAT, IDS, LONG, PIXELS

KEY = "a-key"
METRICS = ["requests_total", "request_seconds_count", "first_token_seconds_count", "input_tokens_total"]
METRICS += ["generated_tokens_total", "batches_total", "running", "waiting", "queue_places", "cache_pages"]
METRICS += ["cache_bytes"]


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, headers=None):
        """The status and the text of an answer. A request with a body is a POST."""
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", **(headers or {})}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, path, **body):
        status, text = self.send(path, body or None)
        assert status == 200, text
        return json.loads(text, object_hook=_without_varying_values)

    def refusal(self, path, headers=None, **body):
        status, text = self.send(path, body or None, headers)
        error = json.loads(text)["error"]
        # An error that named no field may come to name one.
        param = {"param": error["param"]} if error["param"] else {}
        return {"status": status, "type": error["type"], "keys": dict.fromkeys(error), **param}

    def stream(self, path, **body):
        """How a reply is cut into chunks depends on timing, so the caller joins them."""
        _, text = self.send(path, {"stream": True, **body})
        *events, last = re.findall(r"^data: (.*)", text, re.MULTILINE)
        assert last == "[DONE]"
        return [json.loads(event) for event in events]


def _without_varying_values(fields):
    """Keeps only the types of a timestamp and of a reply's random id."""
    varying = ["created"] if fields.get("object") == "model" else ["created", "id"]
    return fields | {name: type(fields[name]).__name__ for name in varying if name in fields}


@contextmanager
def serving(words, **variables):
    command = [*COMMAND, "serve", "--device", "cpu", "--port", "0", *words.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(**variables)) as process:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield Client(int(address[1]))
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def routes():
    models = "-m embedder --model owner/ranker=reranker -m classifier -m vit -m chat=llama"
    with serving(f"{models} --dtype float32 --host 127.0.0.1 --api-key {KEY} --log-text --grace 5") as client:
        yield from _encoder_routes(client)
        yield from _decoder_routes(client)
        yield "models", client.ask("/v1/models")["object"]
        for name in ("embedder", "owner/ranker", "classifier", "vit", "chat"):
            entry = client.ask(f"/v1/models/{name}")
            yield f"model {name}", entry | {"tasks": dict.fromkeys(entry["tasks"], True)}
        yield "health needs no key", client.send("/health", headers={"Authorization": ""})
        status, page = client.send("/", headers={"Authorization": ""})
        yield "dashboard", [status, "<html" in page]
        yield "move", client.ask("/dashboard/move", model="chat", device="cpu")["device"]
        _, metrics = client.send("/metrics")
        for name in METRICS:
            labels = re.search(rf"^warpnet_{name}{{(.*)}}", metrics, re.MULTILINE)[1]
            yield f"labels of {name}", dict.fromkeys(re.findall(r"(\w+)=", labels), True)
        yield "wrong key", client.refusal("/v1/models", {"Authorization": "Bearer other"})
        yield "unknown model", client.refusal("/v1/embeddings", model="none", input="a")
        yield "unknown field", client.refusal("/v1/embeddings", model="embedder", input="a", colour="red")
        yield "empty input", client.refusal("/v1/embeddings", model="embedder", input="")


def _encoder_routes(client):
    def embed(**fields):
        return client.ask("/v1/embeddings", model="embedder", dimensions=3, **fields)

    yield "embed a text", embed(input="the cat", encoding_format="float", user="someone", truncate=None)
    yield "embed texts", embed(input=["cats", LONG], truncate=True)
    yield "embed ids", [embed(input=IDS), embed(input=[IDS, IDS])]
    encoded = embed(input="the cat", encoding_format="base64")["data"][0]["embedding"]
    yield "base64", np.frombuffer(base64.b64decode(encoded), "<f4")
    yield "too long", client.refusal("/v1/embeddings", model="embedder", input=LONG, truncate=False)

    ranking = {"model": "owner/ranker", "query": "cat", "documents": ["cats", "the cat sat.", "a b c"]}
    yield "rerank", client.ask("/v1/rerank", **ranking)
    yield "rerank 2", client.ask("/v2/rerank", **ranking, top_n=2, return_documents=True, truncate=False)
    inputs = ["cats", ["a", "b"], {"text": "c", "text_pair": "d"}]
    yield "classify", client.ask("/classify", model="classifier", input=inputs, top_k=2, truncate=False)
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "png")
    picture = base64.b64encode(file.getvalue()).decode()
    yield "classify images", client.ask("/classify", model="vit", input=[picture, f"data:image/png;base64,{picture}"])


def _decoder_routes(client):
    chat, complete = "/v1/chat/completions", "/v1/completions"
    sampling = {"temperature": 0.8, "top_p": 0.9, "top_k": 9, "min_p": 0.05, "repetition_penalty": 1.2, "seed": 1}
    yield "chat", client.ask(chat, model="chat", messages=CHAT, max_tokens=6, n=1, tools=[])
    messages = [{"role": role, "content": "a cat"} for role in ("developer", "user", "assistant", "user")]
    template = {"chat_template_kwargs": {"greeting": "hello\n"}}
    yield "sampled chat", client.ask(chat, messages=messages, max_completion_tokens=6, **template, **sampling)
    whole = client.ask(complete, model="chat", prompt="the cat", max_tokens=8, ignore_eos=True)
    yield "completion", whole
    stop = whole["choices"][0]["text"][4]
    yield "completions", client.ask(complete, model="chat", prompt=["the cat", "a"], max_tokens=8, stop=[stop])
    yield "overlong prompt", client.refusal(complete, model="chat", prompt=LONG * 9)

    *chunks, last = client.stream(chat, messages=CHAT, max_tokens=6, stream_options={"include_usage": True})
    choices = [chunk["choices"][0] for chunk in chunks]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    yield "streamed chat", [text, choices[0]["delta"]["role"], choices[-1]["finish_reason"]]
    yield "its last chunk", {name: last[name] for name in ("object", "model", "choices", "usage")}
    choices = [chunk["choices"][0] for chunk in client.stream(complete, prompt="the cat", max_tokens=8)]
    yield "streamed completion", ["".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]]


def options():
    limits = "--max-body 500 --max-inputs 3 --max-queue 2 --body-timeout 1"
    with serving(f"-m llama --quantize int8 --allow-host proxy.test {limits}") as client:
        yield "quantize", client.ask("/v1/models")["data"][0]["quantize"]
        yield "max-body", client.refusal("/v1/completions", prompt="a" * 500)
        yield "max-inputs", client.refusal("/v1/chat/completions", messages=CHAT * 2)
        yield "max-queue", client.refusal("/v1/completions", prompt=["a", "b", "c"])
        yield "body-timeout", client.refusal("/v1/completions", {"Content-Length": "400"}, prompt="a")
        yield "allow-host", client.send("/v1/models", headers={"Host": "proxy.test"})[0]
        yield "another host", client.refusal("/v1/models", {"Host": "other.test"})
        yield "another origin", client.refusal("/v1/models", {"Origin": "http://other.test"})
    with serving("-m embedder", WARPNET_API_KEY=KEY) as client:
        yield "key from the environment", client.send("/v1/models")[0]
        yield "no key", client.refusal("/v1/models", {"Authorization": ""})
