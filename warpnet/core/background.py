"""Keeps the compiling of a graph from holding up other threads.

Python hands the GIL over only every 5 ms, which is several steps of a small decoder. Long loops over ops or launches
therefore call `give_way`, which does nothing in any other thread.
"""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_TURN_SECONDS = 1e-4
_TURN_ENDS: ContextVar[float | None] = ContextVar("warpnet_turn_ends", default=None)


def enter_background() -> None:
    """Make `give_way` act, for the rest of the present context."""
    _TURN_ENDS.set(0.0)


def give_way() -> None:
    """In the background, let any thread that waits for the GIL have it."""
    if (ends := _TURN_ENDS.get()) is not None and time.perf_counter() > ends:
        time.sleep(0)
        _TURN_ENDS.set(time.perf_counter() + _TURN_SECONDS)


class _Pauses:
    lock, count, collecting = threading.Lock(), 0, False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Suspend Python's cycle collector, in every thread, for the few milliseconds of a compilation.

    That makes thousands of objects and then drops them all. If the collector saw them, it would take them for lasting
    ones and soon start a full collection, which stops every thread for up to 0.1 s.
    """
    with _Pauses.lock:
        if not _Pauses.count:
            _Pauses.collecting = gc.isenabled()
            gc.disable()
        _Pauses.count += 1
    try:
        yield
    finally:
        with _Pauses.lock:
            _Pauses.count -= 1
            if not _Pauses.count and _Pauses.collecting:
                gc.enable()
