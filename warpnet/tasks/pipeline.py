"""Keeps a device fed: inputs are prepared ahead of it, and the next batch starts before the last one is read."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from warpnet.core.backend import Backend, Pending, Runner
from warpnet.core.dtypes import Array
from warpnet.tasks.faults import require_finite

T = TypeVar("T")
R = TypeVar("R")

_GPU_TOKENS = 16384
_CPU_TOKENS = 1024
_QUIET_SECONDS = 1.0  # a job that ends sooner shows no progress bar unless one is asked for


class Job(NamedTuple):
    """One batch for a runner, and the indices of the inputs in it."""

    indices: Array
    settings: Hashable
    array: Array


def token_budget(backend: Backend) -> int:
    """The most tokens in a batch of several inputs: enough to fill a GPU, or few enough for a CPU's cache."""
    return _GPU_TOKENS if backend.replays_graphs else _CPU_TOKENS


def cores() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int, depth: int) -> Generator[R, None, None]:
    """`map(function, items)` in background threads, which get at most `depth` results ahead of the reader."""
    pool = ThreadPoolExecutor(threads, "warpnet")
    started: deque[Future[R]] = deque()
    try:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > depth:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def gather(
    runner: Runner, jobs: Generator[Job, None, None], shape: Sequence[int], dtype: str, progress: bool | None
) -> Array:
    """Run `jobs`, and put their rows in input order. `dtype` is the one that the model computes in."""
    out = np.empty(shape, np.float32)
    with closing(jobs), _progress_bar(shape[0], progress) as advance:
        for indices, rows in _overlapped(runner, jobs):
            require_finite(rows, dtype, indices)
            out[indices] = rows
            advance(len(indices))
    return out


def _overlapped(runner: Runner, jobs: Iterable[Job]) -> Iterator[tuple[Array, Array]]:
    running: deque[tuple[Array, Pending]] = deque()
    for job in jobs:
        # Both of a GPU's lanes stay busy while this thread stores one result and packs the next batch.
        finished = _finish(*running.popleft()) if len(running) == 2 else None
        running.append((job.indices, runner.submit(job.settings, job.array, rows=len(job.indices))))
        if finished:
            yield finished
    while running:
        yield _finish(*running.popleft())


def _finish(indices: Array, pending: Pending) -> tuple[Array, Array]:
    return indices, pending.result()


@contextmanager
def _progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], None]]:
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

            bar = tqdm(total=total, initial=done, unit=" inputs", leave=bool(wanted))

    try:
        advance(0)
        yield advance
    finally:
        if bar is not None:
            bar.close()
