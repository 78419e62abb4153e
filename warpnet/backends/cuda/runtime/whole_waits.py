"""Keeps waits for a whole GPU apart from the work of linked GPUs, whichever model or thread they come from.

Such a wait breaks a capture that is under way. Between the launches of two linked GPUs it could last for ever.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_dropped: list[Any] = []


@contextmanager
def alone() -> Iterator[None]:
    """Hold this around such a wait, and around what it must not meet."""
    try:
        with _lock:
            yield
    finally:
        _destroy_dropped()


class Held:
    """Holds a `value` whose destructor waits for a whole GPU, and puts that off while anything runs `alone`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __del__(self) -> None:
        _dropped.append(self.__dict__.pop("value"))
        _destroy_dropped()


def _destroy_dropped() -> None:
    while _dropped and _lock.acquire(blocking=False):
        try:
            _dropped.clear()
        finally:
            _lock.release()
