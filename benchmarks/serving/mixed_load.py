"""Many requests of every kind, a tenth of them bad or abandoned, with each answer held to the library's."""

import asyncio
import base64
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.checkpoints.word_tokenizer import random_text
from benchmarks.harness import accuracy
from benchmarks.serving.loopback import Connection, events, request

CLIENTS = 32
_DISTINCT_INPUTS = 40
_REPLY = 8
_MARGIN = 1e-3  # a reply whose two best logits are ever closer than this is left out, since rounding could change it
_SETTLING_SECONDS = 5


class Request(NamedTuple):
    """A request with the check of its answer, or with the moment at which its client disconnects."""

    data: bytes
    status: int = 200
    is_right: Callable[[bytes], bool] = bool
    disconnects: str = ""


class Outcome(NamedTuple):
    """What `run` found. `faults` counts each thing that must not happen."""

    seconds: float
    kinds: Counter[str]
    faults: Counter[str]
    first_mb: float
    last_mb: float


def _close(found: Any, expected: Any) -> bool:
    return np.shape(found) == np.shape(expected) and np.allclose(found, expected, 0, accuracy.FLOAT32_MODEL)


def _same_vectors(expected: np.ndarray, body: bytes) -> bool:
    rows = [item["embedding"] for item in json.loads(body)["data"]]
    return _close([np.frombuffer(base64.b64decode(r), "<f4") if isinstance(r, str) else r for r in rows], expected)


def _same_ranking(expected: np.ndarray, body: bytes) -> bool:
    scores = {item["index"]: item["relevance_score"] for item in json.loads(body)["results"]}
    return _close([scores[index] for index in sorted(scores)], expected)


def _same_scores(expected: list[dict[str, float]], body: bytes) -> bool:
    found = [item["scores"]["relevant"] for item in json.loads(body)["data"]]
    return _close(found, [row["relevant"] for row in expected])


def _same_text(expected: str, stream: bool, body: bytes) -> bool:
    choices = [chunk["choices"][0] for chunk in (events(body) if stream else [json.loads(body)])]
    parts = [choice.get("delta", choice.get("message", choice)) for choice in choices]
    return "".join(part.get("content", part.get("text", "")) for part in parts) == expected


def _good(encoder: Any, decoder: Any, vocabulary: int, random: np.random.Generator) -> Iterator[Request]:
    for turn in range(_DISTINCT_INPUTS):
        texts = [random_text(random, random.integers(1, 40), vocabulary) for _ in range(random.integers(1, 5))]
        ids = [[2, *row, 3] for row in random.integers(vocabulary, size=(2, 7)).tolist()]  # within [CLS] and [SEP]
        for given, form in ((texts, "base64"), (texts[:1], "float"), (ids, "base64")):
            body = {"model": "encoder", "input": given, "encoding_format": form}
            yield Request(request("/v1/embeddings", body), 200, partial(_same_vectors, encoder.embed(given)))
        body = {"query": texts[0], "documents": texts}
        yield Request(request("/v1/rerank", body), 200, partial(_same_ranking, encoder.rerank(texts[0], texts)))
        yield Request(request("/classify", {"input": texts}), 200, partial(_same_scores, encoder.classify(texts)))
        messages = [{"role": "user", "content": texts[0]}]
        for path, key, prompt in (("chat/completions", "messages", messages), ("completions", "prompt", texts[-1])):
            reply = decoder.generate(prompt, max_new_tokens=_REPLY)
            best = np.sort(decoder.forward(reply.prompt_ids + reply.token_ids[:-1]).numpy()[-_REPLY:])
            if (best[:, -1] - best[:, -2]).min() > _MARGIN:
                body = {key: prompt, "max_tokens": _REPLY, "stream": bool(turn % 2)}
                yield Request(request(f"/v1/{path}", body), 200, partial(_same_text, reply.text, body["stream"]))


def _bad(vocabulary: int) -> list[Request]:
    embed, chat = {"model": "encoder"}, {"messages": [{"role": "user", "content": "w7"}], "stream": True}
    return [
        Request(request("/v1/embeddings", b'{"input": '), 400),
        Request(request("/v1/embeddings", embed | {"input": ["w7", ""]}), 400),
        Request(request("/v1/embeddings", embed | {"input": "\ud800"}), 400),
        Request(request("/v1/embeddings", embed | {"input": [[2, 3], [2, vocabulary, 3]]}), 400),  # fails in a batch
        Request(request("/v1/embeddings", embed | {"input": ["w7 " * 600], "truncate": False}), 400),
        Request(request("/v1/embeddings", {"model": "other", "input": "w7"}), 404),
        Request(request("/classify", {"input": ["w7"] * 3000}), 400),
        Request(request("/v1/completions", {"prompt": "w7 " * 3000, "stream": True}), 400),
        Request(request("/v1/chat/completions", chat | {"n": 0}), 400),
        Request(request("/v1/chat/completions", chat | {"temperature": -1}), 400),
    ]


def _abandoned() -> list[Request]:
    long = {"prompt": "w7 w8", "max_tokens": 200}
    return [
        Request(request("/v1/completions", long | {"stream": True}), disconnects="streaming"),
        Request(request("/v1/completions", long), disconnects="waiting"),
        Request(request("/v1/embeddings", {"model": "encoder", "input": ["w7 w8"] * 20}), disconnects="waiting"),
        Request(request("/classify", {"input": "w7"})[:-5], disconnects="waiting"),
    ]


async def _send_all(port: int, requests: list[Request], faults: Counter[str]) -> None:
    remaining = iter(requests)

    async def client() -> None:
        connection = Connection(port)
        for item in remaining:
            if item.disconnects:
                reader = await connection.send(item.data)
                await (reader.readuntil(b"data: ") if item.disconnects == "streaming" else asyncio.sleep(0.002))
                connection.close()
                continue
            status, body = await connection.ask(item.data)
            faults["wrong answers"] += status != item.status or not item.is_right(body)
        connection.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def _settled_mb(port: int, faults: Counter[str]) -> float:
    connection, deadline = Connection(port), time.monotonic() + _SETTLING_SECONDS
    while (held := await connection.metric("warpnet_(?:queue_places|cache_pages)")) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    faults["queue slots or cache pages never freed"] = int(held)
    faults["5xx"] = int(await connection.metric('warpnet_requests_total.*status="5'))
    megabytes = await connection.metric("process_resident_memory_bytes") / 1e6
    connection.close()
    return megabytes


async def run(port: int, encoder: Any, decoder: Any, vocabulary: int, count: int) -> Outcome:
    """`count` requests, in which a GPU records its graphs; then as many again between two readings of its memory."""
    random, faults = np.random.default_rng(0), Counter[str]()
    pools = {
        "good": list(_good(encoder, decoder, vocabulary, random)),
        "bad": _bad(vocabulary),
        "abandoned": _abandoned(),
    }
    readings = []
    kinds = Counter(good=count - 2 * (count // 20), bad=count // 20, abandoned=count // 20)
    for _ in range(2):
        requests = [
            pools[kind][random.integers(len(pools[kind]))] for kind in random.permutation(list(kinds.elements()))
        ]
        began = time.perf_counter()
        await _send_all(port, requests, faults)
        seconds = time.perf_counter() - began
        readings.append(await _settled_mb(port, faults))
    return Outcome(seconds, kinds, +faults, *readings)
