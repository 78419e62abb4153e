"""Dynamic batching for an encoder. There is no waiting window: the requests that came during one batch form the next.

A batch holds a bounded number of tokens, so a large request goes through in slices and takes turns with the others.
A small request goes ahead of the slices, and so waits only for the batch that is running.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import WarpNetError
from warpnet.tasks.faults import blame

_MAX_INPUTS = 1024  # in a batch; each costs host time however short it is
_SMALL_SHARE = 0.25  # a job is small if it has at most this share of a batch's tokens
_MAX_OVERTAKES = 4  # batches in a row that may go ahead of the oldest job, which would otherwise starve


class Rows(NamedTuple):
    """For each input: its result, its tokens, and whether it was cut to that many."""

    rows: Array
    lengths: Sequence[int]
    cut: Sequence[bool]


@dataclass(eq=False, slots=True)
class _Job:
    """A request, or a slice of one."""

    key: Hashable
    inputs: list[Any]
    tokens: int
    first: int  # the index of inputs[0] in its request
    answer: "asyncio.Future[Rows | Exception]"


class Batcher:
    """Calls `compute(key, inputs)` in one thread, on inputs of one key. Use it only from the event loop."""

    def __init__(self, compute: Callable[[Any, list[Any]], Rows], max_tokens: int) -> None:
        self._compute = compute
        self.max_tokens = max_tokens
        self._thread = ThreadPoolExecutor(1, "warpnet-batcher")
        self._queue: dict[_Job, None] = {}  # oldest first
        self._overtakes = 0
        self.running = 0
        self.batches = 0

    @property
    def waiting(self) -> int:
        """The requests that are not in the present batch."""
        return len(self._queue)

    async def run(self, key: Hashable, inputs: list[Any], tokens: Sequence[int]) -> Rows:
        """The results of `inputs`, which have about `tokens` each. Only one slice of them is queued at a time."""
        parts = []
        for start, stop, total in self._slices(tokens):
            job = _Job(key, inputs[start:stop], total, start, asyncio.get_running_loop().create_future())
            self._queue[job] = None
            try:
                self._start()
                part = await job.answer
            finally:
                self._queue.pop(job, None)
            if isinstance(part, Exception):
                raise part
            parts.append(part)
        if len(parts) == 1:
            return parts[0]
        rows, lengths, cut = zip(*parts, strict=True)
        return Rows(np.concatenate(rows), np.concatenate(lengths).tolist(), np.concatenate(cut).tolist())

    def close(self) -> None:
        """Wait for the batch that is running, and end the thread."""
        self._thread.shutdown()

    def _slices(self, tokens: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """The start, stop and tokens of each run of inputs that fits a batch. A longer input goes alone."""
        start = 0
        total = 0
        for index, size in enumerate(tokens):
            if index > start and not self._fits(index - start + 1, total + size):
                yield start, index, total
                start = index
                total = 0
            total += size
        yield start, len(tokens), total

    def _fits(self, inputs: int, tokens: int) -> bool:
        return inputs <= _MAX_INPUTS and tokens <= self.max_tokens

    def _start(self) -> None:
        if self.running or not self._queue:
            return
        jobs = self._next_batch()
        for job in jobs:
            del self._queue[job]
        self.running = len(jobs)
        self.batches += 1
        self._thread.submit(self._work, jobs, asyncio.get_running_loop())

    def _next_batch(self) -> list[_Job]:
        """The small jobs if there are any and it is their turn, or else the oldest job and those that fit beside it."""
        oldest = next(iter(self._queue))
        small = [job for job in self._queue if job.tokens <= _SMALL_SHARE * self.max_tokens]
        first, *others = small if small and self._overtakes < _MAX_OVERTAKES else self._queue
        self._overtakes = 0 if first is oldest else self._overtakes + 1
        batch = [first]
        inputs = len(first.inputs)
        tokens = first.tokens
        for job in others:
            if job.key == first.key and self._fits(inputs + len(job.inputs), tokens + job.tokens):
                batch.append(job)
                inputs += len(job.inputs)
                tokens += job.tokens
        return batch

    def _work(self, jobs: list[_Job], loop: asyncio.AbstractEventLoop) -> None:
        loop.call_soon_threadsafe(self._finish, self._answers(jobs))

    def _finish(self, answers: dict[_Job, Rows | Exception]) -> None:
        for job, answer in answers.items():
            if not job.answer.done():
                job.answer.set_result(answer)
        self.running = 0
        self._start()

    def _answers(self, jobs: list[_Job]) -> dict[_Job, Rows | Exception]:
        """Each job's rows or error. A batch that fails is halved and run again until the faulty job is alone."""
        try:
            rows, lengths, cut = self._compute(jobs[0].key, [item for job in jobs for item in job.inputs])
        except Exception as error:
            if len(jobs) == 1:
                return {jobs[0]: _renumbered(error, jobs[0].first)}
        else:
            answers: dict[_Job, Rows | Exception] = {}
            start = 0
            for job in jobs:
                own = slice(start, start + len(job.inputs))
                answers[job] = Rows(rows[own], lengths[own], cut[own])
                start = own.stop
            return answers
        half = len(jobs) // 2
        return self._answers(jobs[:half]) | self._answers(jobs[half:])


def _renumbered(error: Exception, first: int) -> Exception:
    """An error about an input of a slice, as one about that input of the whole request."""
    facts = vars(error)
    if isinstance(error, WarpNetError) and "index" in facts:
        renumbered = blame(type(error), first + facts["index"], facts["reason"])
        vars(renumbered).update(facts, index=first + facts["index"])  # keeps its `code`
        return renumbered
    return error
