"""Host threads: work done ahead of its reader, and a share of the cores for each of several CPU batches."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int, depth: int) -> Generator[R, None, None]:
    """`map(function, items)` in background threads, which get at most `depth` results ahead of the reader."""
    from concurrent.futures import Future, ThreadPoolExecutor  # slow to import, and one input never needs it

    pool = ThreadPoolExecutor(threads, "warpnet")
    started: deque[Future[R]] = deque()
    try:
        for item in items:
            started.append(pool.submit(copy_context().run, function, item))
            if len(started) > depth:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _Blas:
    """BLAS's thread count. It belongs to the whole process, so the last caller to finish restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._limit: Any = None
        self._usual = 1

    @cached_property
    def _libraries(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def threads(self) -> int:
        """How many threads BLAS is set to use, by the user or by default; 1 if it cannot be controlled."""
        with self._lock:
            if not self._callers:
                self._usual = max((library["num_threads"] for library in self._libraries.info()), default=1)
            return self._usual

    @contextmanager
    def single_threaded(self) -> Iterator[None]:
        """Keep each BLAS call on the thread that makes it."""
        with self._lock:
            if not self._callers:
                self._limit = self._libraries.limit(limits=1)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._limit.restore_original_limits()


BLAS = _Blas()
