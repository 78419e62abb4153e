"""The workloads. Each drives an engine, and gives its figures with a few of the replies for checking."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.harness.prompts import Prompts
from benchmarks.load.engine import Engine, Reply, Request

FIRST_TOKEN_P50, FIRST_TOKEN_P99 = "first token p50", "first token p99"
TOKEN_P50, TOKEN_P99 = "time a token p50", "time a token p99"

_MOST_CALLS = 3
_ENOUGH_S = 1.5  # no further call is made once the calls have taken this long
_HEAD_START_S = 0.25  # before the first arrival, for an engine's client to get ready


class Outcome(NamedTuple):
    """Seconds by name, and (prompt, reply) pairs."""

    seconds: dict[str, float]
    samples: list[tuple[list[int], list[int]]]


@dataclass(frozen=True)
class FirstReply:
    """From before the process starts to the end of a short reply."""

    def __str__(self) -> str:
        return "first reply"

    def run(self, engine: Engine, prompts: Prompts) -> Outcome:
        """Gives the moment at which the reply ended; the parent process knows when this one began."""
        _, samples = _timed_call(engine, prompts.batch(1, 16), 4)
        return Outcome({"ended": time.monotonic()}, samples)


@dataclass(frozen=True)
class Batch:
    """One call on `sequences` prompts. The figure is that of one long call, or the best of a few short ones."""

    sequences: int
    prompt: int
    reply: int
    least_calls: int = 1

    def __str__(self) -> str:
        return f"{self.sequences} x {self.prompt}/{self.reply}"

    def run(self, engine: Engine, prompts: Prompts) -> Outcome:
        times: list[float] = []
        while len(times) < self.least_calls or (len(times) < _MOST_CALLS and sum(times) < _ENOUGH_S):
            seconds, samples = _timed_call(engine, prompts.batch(self.sequences, self.prompt), self.reply)
            times.append(seconds)
        return Outcome({"call": min(times)}, samples)


@dataclass(frozen=True)
class DecodeStep:
    """A step of `sequences` sequences, while their context grows from `context` tokens to twice that.

    It comes from the difference between a call with those steps and one without, so it needs no engine's own clock.
    """

    sequences: int
    context: int = 128

    def __str__(self) -> str:
        return f"batch {self.sequences}"

    def run(self, engine: Engine, prompts: Prompts) -> Outcome:
        prefill = Batch(self.sequences, self.context, 1, least_calls=2).run(engine, prompts)
        whole = Batch(self.sequences, self.context, 1 + self.context, least_calls=2).run(engine, prompts)
        decoding = whole.seconds["call"] - prefill.seconds["call"]
        if decoding <= 0:
            raise RuntimeError("the call with the steps took no longer than the one without; is the machine busy?")
        return Outcome({"step": decoding / self.context}, whole.samples)


class LogNormal(NamedTuple):
    """A distribution of lengths. `sigma` is the standard deviation of their logarithms."""

    median: int
    sigma: float
    most: int

    def draw(self, random: np.random.Generator, count: int) -> list[int]:
        """Lengths of at least 2, so that every reply has a time between tokens."""
        return random.lognormal(np.log(self.median), self.sigma, count).round().clip(2, self.most).astype(int).tolist()


@dataclass(frozen=True)
class Arrivals:
    """A Poisson stream of `count` requests at `rate` a second. Every run has the same times and lengths.

    The wait for a first token counts from when the request was due, so a client that is held up hides no delay. A
    request's time a token is its mean after the first.
    """

    rate: float
    count: int
    prompt: LogNormal
    reply: LogNormal
    warm: bool = False
    """Whether the same stream, with other tokens, has already run in this process."""

    def __str__(self) -> str:
        return "warm arrivals" if self.warm else "fresh arrivals"

    def run(self, engine: Engine, prompts: Prompts) -> Outcome:
        random = np.random.default_rng(0)
        offsets = random.exponential(1 / self.rate, self.count).cumsum().tolist()
        token_ids = [prompts.one(length) for length in self.prompt.draw(random, self.count)]
        new_tokens = self.reply.draw(random, self.count)
        start = time.monotonic() + _HEAD_START_S
        requests = list(map(Request, token_ids, new_tokens, [start + offset for offset in offsets]))
        replies = engine.serve(requests)
        samples = _checked_samples(requests, replies)
        waits = [reply.first_token_at - request.due for request, reply in zip(requests, replies, strict=True)]
        paces = [(reply.last_token_at - reply.first_token_at) / (len(reply.token_ids) - 1) for reply in replies]
        percentiles = [*np.percentile(waits, [50, 99]).tolist(), *np.percentile(paces, [50, 99]).tolist()]
        names = FIRST_TOKEN_P50, FIRST_TOKEN_P99, TOKEN_P50, TOKEN_P99
        return Outcome(dict(zip(names, percentiles, strict=True)), samples)


Workload = FirstReply | Batch | DecodeStep | Arrivals


def _timed_call(engine: Engine, batch: list[list[int]], new_tokens: int) -> tuple[float, list]:
    began = time.perf_counter()
    replies = engine.generate(batch, new_tokens)
    seconds = time.perf_counter() - began
    return seconds, _checked_samples([Request(prompt, new_tokens) for prompt in batch], replies)


def _checked_samples(requests: Sequence[Request], replies: Sequence[Reply]) -> list[tuple[list[int], list[int]]]:
    """Raise if any reply did less work than was asked. Gives the first, middle, last and longest requests."""
    for request, reply in zip(requests, replies, strict=True):
        if len(reply.token_ids) != request.new_tokens:
            raise WrongAnswerError(f"a reply has {len(reply.token_ids)} tokens, not {request.new_tokens}")
        if reply.cached_tokens:
            raise WrongAnswerError(f"{reply.cached_tokens} tokens of a new prompt were taken from the cache")
    longest = max(range(len(requests)), key=lambda index: len(requests[index].prompt))
    chosen = sorted({0, len(requests) // 2, len(requests) - 1, longest})
    return [(requests[index].prompt, replies[index].token_ids) for index in chosen]
