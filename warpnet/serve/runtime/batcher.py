"""Lets concurrent requests share an encoder's batches. None waits for company: what came during one run is the next."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import WarpNetError
from warpnet.tasks.faults import blame


class Rows(NamedTuple):
    """For each input: its result, its tokens, and whether it was cut to that many."""

    rows: Array
    lengths: Sequence[int]
    cut: Sequence[bool]


@dataclass(eq=False, slots=True)
class _Job:
    key: Hashable
    inputs: list[Any]
    first: int  # the index of inputs[0] in its request
    answer: "asyncio.Future[Rows | Exception]"


class Batcher:
    """Calls `compute(key, inputs)` in one thread, on at most `most` inputs. Its state belongs to the event loop."""

    def __init__(self, compute: Callable[[Any, list[Any]], Rows], most: int) -> None:
        self._compute, self._most = compute, most
        self._thread = ThreadPoolExecutor(1, "warpnet-batcher")
        self._queue: dict[_Job, None] = {}
        self.running = self.batches = 0

    @property
    def waiting(self) -> int:
        """The requests that are not in the present batch."""
        return len(self._queue)

    async def run(self, key: Hashable, inputs: list[Any]) -> Rows:
        """A long request goes in slices, so that others get turns and it stops soon after its client leaves."""
        parts = []
        for first in range(0, len(inputs), self._most):
            job = _Job(key, inputs[first : first + self._most], first, asyncio.get_running_loop().create_future())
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

    def _start(self) -> None:
        if self.running or not self._queue:
            return
        key, jobs, room = next(iter(self._queue)).key, [], self._most
        for job in list(self._queue):
            if job.key == key and len(job.inputs) <= room:
                jobs.append(job)
                room -= len(job.inputs)
                del self._queue[job]
        self.running, self.batches = len(jobs), self.batches + 1
        self._thread.submit(self._work, jobs, asyncio.get_running_loop())

    def _work(self, jobs: list[_Job], loop: asyncio.AbstractEventLoop) -> None:
        loop.call_soon_threadsafe(self._finish, self._answers(jobs))

    def _finish(self, answers: dict[_Job, Rows | Exception]) -> None:
        for job, answer in answers.items():
            if not job.answer.done():
                job.answer.set_result(answer)
        self.running = 0
        self._start()

    def _answers(self, jobs: list[_Job]) -> dict[_Job, Rows | Exception]:
        """A batch that fails is halved until the fault is alone."""
        try:
            rows, lengths, cut = self._compute(jobs[0].key, [item for job in jobs for item in job.inputs])
        except Exception as error:
            if len(jobs) == 1:
                return {jobs[0]: _renumbered(error, jobs[0].first)}
        else:
            answers: dict[_Job, Rows | Exception] = {}
            start = 0
            for job in jobs:
                own = slice(start, start := start + len(job.inputs))
                answers[job] = Rows(rows[own], lengths[own], cut[own])
            return answers
        return self._answers(jobs[: len(jobs) // 2]) | self._answers(jobs[len(jobs) // 2 :])


def _renumbered(error: Exception, first: int) -> Exception:
    facts = vars(error)
    if isinstance(error, WarpNetError) and "index" in facts:
        renumbered = blame(type(error), first + facts["index"], facts["reason"])
        vars(renumbered).update(facts, index=first + facts["index"])  # keeps its `code`
        return renumbered
    return error
