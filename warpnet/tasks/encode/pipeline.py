"""Keeps a device fed: the next batch starts before the last one is read."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpnet.core.backend import Backend, Pending
from warpnet.core.dtypes import Array
from warpnet.core.tap import TAP
from warpnet.core.tensor import Tensor
from warpnet.tasks.encode import threads
from warpnet.tasks.faults import require_finite

if TYPE_CHECKING:
    from warpnet.models import Network

_CPU_WORKERS = 8  # each holds a batch's activations, and they all share the GIL
_LOGITS_BYTES = 1 << 28  # for a batch's logits over the vocabulary
_QUIET_SECONDS = 1.0  # a job that ends sooner shows no progress bar unless one is asked for


class Job(NamedTuple):
    """One batch for a runner, and the indices of the inputs in it."""

    indices: Array
    settings: Hashable
    array: Array
    rows: Sequence[int] = ()
    """How many rows of the output each input has, unless that is one."""


class Pipeline:
    """Runs batches through one function of `network`, which computes in `dtype`. `most_bytes` bounds their scratch."""

    def __init__(
        self, backend: Backend, function: Callable[..., Tensor], dtype: str, network: Network, most_bytes: int | None
    ) -> None:
        self._runner, self._dtype, self._runs_ahead = backend.runner(function), dtype, backend.traits.runs_ahead
        self._backend, self._function = backend, function
        self.budget = backend.traits.batch_tokens
        """The most tokens in a batch of several inputs."""
        self._logits_bytes = _LOGITS_BYTES
        if most_bytes is not None:
            # A GPU has two batches in flight, and keeps the arenas that they have outgrown. The CPU has its workers.
            copies = 8 if self._runs_ahead else 2 * _CPU_WORKERS
            self.budget = max(min(self.budget, most_bytes // (copies * network.scratch_bytes_per_token)), 1)
            self._logits_bytes = min(_LOGITS_BYTES, most_bytes // (2 * copies))

    def budget_with(self, logits_per_token: int) -> int:
        """As `budget`, for a batch that also computes this many logits for each token."""
        return max(min(self.budget, self._logits_bytes // max(4 * logits_per_token, 1)), 1)

    def run(self, settings: Hashable, array: Array, count: int, rows_each: int = 1) -> Array:
        """The output of one batch of `count` inputs."""
        rows = self._start(settings, array, count, count * rows_each).result()
        require_finite(rows, self._dtype, range(count))
        return rows

    def gather(self, jobs: Generator[Job, None, None], count: int, width: int, progress: bool | None) -> Array:
        """One row for each of the `count` inputs in `jobs`, in input order."""
        out = np.empty((count, width), np.float32)
        with closing(jobs), closing(self._results(jobs)) as results, progress_bar(count, progress) as advance:
            for job, rows in results:
                require_finite(rows, self._dtype, job.indices)
                out[job.indices] = rows
                advance(len(job.indices))
        return out

    def gather_each(
        self, jobs: Generator[Job, None, None], count: int, finish: Callable[[Array], Any], progress: bool | None
    ) -> Array:
        """As `gather`, for an array of objects: what `finish` makes of each input's rows."""
        out = np.empty(count, object)
        with closing(jobs), closing(self._results(jobs)) as results, progress_bar(count, progress) as advance:
            for job, rows in results:
                sizes = job.rows or [1] * len(job.indices)
                require_finite(rows, self._dtype, np.repeat(job.indices, sizes))
                for index, own in zip(job.indices, np.split(rows, np.cumsum(sizes)[:-1]), strict=True):
                    out[index] = finish(own)
                advance(len(job.indices))
        return out

    def _results(self, jobs: Iterator[Job]) -> Generator[tuple[Job, Array], None, None]:
        return self._overlapped(jobs) if self._runs_ahead else self._side_by_side(jobs)

    def _submit(self, job: Job) -> tuple[Job, Pending]:
        return job, self._start(job.settings, job.array, len(job.indices), sum(job.rows) or len(job.indices))

    def _start(self, settings: Hashable, array: Array, count: int, rows: int) -> Pending:
        if (tap := TAP.get()) is None:
            return self._runner.submit(settings, array, rows=rows)
        with tap.batch(self._backend, self._function, settings, array, count):
            return self._runner.submit(settings, array, rows=rows)

    def _overlapped(self, jobs: Iterator[Job]) -> Generator[tuple[Job, Array], None, None]:
        """Both of a GPU's lanes stay busy while this thread stores one result and packs the next batch."""
        running: deque[tuple[Job, Pending]] = deque()
        for job in jobs:
            finished = _finish(*running.popleft()) if len(running) == 2 else None
            running.append(self._submit(job))
            if finished:
                yield finished
        while running:
            yield _finish(*running.popleft())

    def _side_by_side(self, jobs: Iterator[Job]) -> Generator[tuple[Job, Array], None, None]:
        """A batch for each core. BLAS's own threads would leave all but one idle outside the matrix products."""

        def compute(job: Job) -> tuple[Job, Array]:
            return _finish(*self._submit(job))

        workers = min(threads.BLAS.threads(), _CPU_WORKERS)
        first = list(islice(jobs, workers))
        if len(first) <= max(1, workers // 4):
            yield from map(compute, chain(first, jobs))
        else:
            with threads.BLAS.single_threaded():
                yield from threads.ahead(compute, chain(first, jobs), workers, depth=2 * workers)


def _finish(job: Job, pending: Pending) -> tuple[Job, Array]:
    return job, pending.result()


@contextmanager
def progress_bar(total: int | None, wanted: bool | None, unit: str = " inputs") -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of finished inputs."""
    on_terminal = wanted is None and sys.stderr is not None and sys.stderr.isatty()
    due = 0 if wanted else time.monotonic() + _QUIET_SECONDS if on_terminal else float("inf")
    bar, done = None, 0

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() >= due:
            from tqdm import tqdm

            bar = tqdm(total=total, initial=done, unit=unit, leave=bool(wanted))

    try:
        advance(0)
        yield advance
    finally:
        if bar is not None:
            bar.close()
