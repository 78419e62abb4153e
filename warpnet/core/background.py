"""Lets a thread that compiles in the background give way to the others.

Python hands the GIL over only every 5 ms, which is several steps of a small decoder. Long loops over ops or launches
therefore call `give_way`, which does nothing in any other thread.
"""

import time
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
