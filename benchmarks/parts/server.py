"""`warpnet serve` on loopback, against the library in the client's process. On the CPU, the models are tiny."""

import asyncio
import base64
import json
import statistics
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import warpnet as wn
from benchmarks.checkpoints import decoders, served_bert, word_tokenizer
from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import LLAMA_1B, TINY_LLAMA, Decoder
from benchmarks.serving import mixed_load
from benchmarks.serving.loopback import Connection, events, request, serving

_STREAMS, _MIXED = 64, 20_000
_MOST_GROWTH = 0.03  # of resident memory; the dashboard's five minutes of samples take about 1 MB
_TINY_BERT = 2, 64, 2, 1000


class Scale(NamedTuple):
    """What is timed on one kind of device. A chat's prompt and its reply each have `tokens` tokens."""

    encoder_name: str
    encoder: tuple[int, int, int, int]
    decoder: Decoder
    tokens: int
    limit_s: float


GPU = Scale("MiniLM-L6", (6, 384, 12, 30522), LLAMA_1B, 128, 120)
CPU = Scale("tiny BERT", _TINY_BERT, TINY_LLAMA, 32, 900)


def cases(setup: Setup) -> list[Case]:
    """One request's cost, many streams' speed, and a long mixed load."""
    scale = CPU if setup.device == "cpu" else GPU
    rows = {
        ("Server, one embedding", scale.encoder_name): one_embedding,
        (f"Server, {_STREAMS} streaming chats", scale.decoder.name): streaming_chats,
        (f"Server, memory after {_MIXED:,} mixed requests", f"tiny models, {setup.device}"): mixed_requests,
    }
    prepare = partial(_prepare, setup)
    return [
        Case(*names, partial(measure, setup, scale), prepare, limit_s=scale.limit_s) for names, measure in rows.items()
    ]


@cache
def _prepare(setup: Setup) -> dict[str, Path]:
    scale = CPU if setup.device == "cpu" else GPU
    decoder = partial(decoders.with_tokenizer, setup.checkpoints, files=word_tokenizer.files)
    return {
        "encoder": served_bert.checkpoint(setup.scratch / "served-encoder", *scale.encoder),
        "decoder": decoder(scale.decoder, folder=setup.scratch / "served-decoder"),
        "tiny encoder": served_bert.checkpoint(setup.scratch / "served-tiny-encoder", *_TINY_BERT),
        "tiny decoder": decoder(TINY_LLAMA, folder=setup.scratch / "served-tiny-decoder"),
    }


def one_embedding(setup: Setup, scale: Scale, rounds: int = 8, turn: int = 200) -> Figures:
    """The median time from a text to its vector, over a connection that is kept open."""
    folder = _prepare(setup)["encoder"]
    model = wn.load(folder, setup.device)
    text = word_tokenizer.random_text(np.random.default_rng(0), 14, scale.encoder[-1])

    async def measure(connection: Connection) -> dict[str, list[float]]:
        async def served() -> np.ndarray:
            _, body = await connection.ask(request("/v1/embeddings", {"input": text, "encoding_format": "base64"}))
            return np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "<f4")

        async def direct() -> np.ndarray:
            return model.embed(text)

        accuracy.check("the server", await served(), await direct(), accuracy.FLOAT32_MODEL)
        times: dict[str, list[float]] = {WARPNET: [], "the library call": []}
        for samples, call in [*zip(times.values(), (served, direct), strict=True)] * rounds:
            for _ in range(turn):
                began = time.perf_counter()
                await call()
                samples.append(1000 * (time.perf_counter() - began))
        connection.close()
        return times

    with serving({"encoder": folder}, setup.device, scale.limit_s) as port:
        times = {name: statistics.median(found) for name, found in asyncio.run(measure(Connection(port))).items()}
    return compare("ms", times, f"the server adds {times[WARPNET] - times['the library call']:.2f} ms")


def streaming_chats(setup: Setup, scale: Scale, warm_ups: int = 2, rounds: int = 3) -> Figures:
    """The median time for all the replies to chats that neither side has seen."""
    folder = _prepare(setup)["decoder"]
    model = wn.load(folder, setup.device)
    count = scale.tokens
    prompts = Prompts(scale.decoder.vocabulary)
    options = {"max_tokens": count, "stream": True, "stream_options": {"include_usage": True}}

    async def measure(connections: list[Connection]) -> list[tuple[float, float]]:
        times = []
        for _ in range(warm_ups + rounds):
            chats = [[{"role": "user", "content": word_tokenizer.text(prompts.one(count))}] for _ in connections]
            requests = [request("/v1/chat/completions", {"messages": chat, **options}) for chat in chats]
            began = time.perf_counter()
            answers = await asyncio.gather(*map(Connection.ask, connections, requests))
            between = time.perf_counter()
            replies = model.generate_batch(chats, max_new_tokens=count)
            times.append((between - began, time.perf_counter() - between))
            _check_streams([body for _, body in answers], replies, count)
        for connection in connections:
            connection.close()
        return times[warm_ups:]

    with serving({"decoder": folder}, setup.device, scale.limit_s) as port:
        times = asyncio.run(measure([Connection(port) for _ in range(_STREAMS)]))
    served, direct = map(statistics.median, zip(*times, strict=True))
    note = f"{_STREAMS * count / served:,.0f} tokens/s, {direct / served:.0%} of generate_batch's"
    return compare("s", {WARPNET: served, "generate_batch": direct}, note)


def _check_streams(bodies: list[bytes], replies: list[Any], count: int) -> None:
    """Random weights give near ties, which another batch may round the other way, so most first words must agree."""
    alike = 0
    for body, reply in zip(bodies, replies, strict=True):
        *chunks, totals = events(body)
        said = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks).split()
        usage = totals["usage"]
        if {len(said), usage["completion_tokens"], len(reply.token_ids)} != {count}:
            raise accuracy.WrongAnswerError(f"a stream has {len(said)} words, not {count}")
        if usage["prompt_tokens_details"]["cached_tokens"]:
            raise RuntimeError("a prompt was found in the cache, so the server's time would be too short")
        alike += said[0] == reply.text.split()[0]
    if alike <= len(replies) // 2:
        raise accuracy.WrongAnswerError(f"only {alike} of {len(replies)} streams start as generate_batch's replies do")


def mixed_requests(setup: Setup, scale: Scale, count: int = _MIXED) -> Figures:
    """The server's resident memory after the requests and before them. In float32, every answer can be checked."""
    folders = {name: _prepare(setup)[f"tiny {name}"] for name in ("encoder", "decoder")}
    models = [wn.load(folder, setup.device, "float32") for folder in folders.values()]
    with serving(folders, setup.device, scale.limit_s, "--dtype=float32") as port:
        found = asyncio.run(mixed_load.run(port, *models, TINY_LLAMA.vocabulary, count))
    faults = [f"{number} {fault}" for fault, number in found.faults.items()]
    if found.last_mb > found.first_mb * (1 + _MOST_GROWTH):
        faults.append(f"memory grew by {found.last_mb - found.first_mb:.0f} MB")
    note = (
        f"{count / found.seconds:,.0f} requests/s; {found.kinds['bad']:,} bad, {found.kinds['abandoned']:,} abandoned"
    )
    figures = compare("MB", {WARPNET: found.last_mb, "itself before them": found.first_mb}, note)
    return replace(figures, error="; ".join(faults), note=note + ("" if found.faults else "; no wrong answer, no 5xx"))
