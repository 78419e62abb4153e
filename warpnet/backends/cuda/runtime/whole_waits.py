"""Keeps waits for a whole GPU apart from the work of linked GPUs, whichever model or thread they come from.

Such a wait breaks a capture that is under way. Between the launches of two linked GPUs it could last for ever.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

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

    # By their holder's id. Kept here, a value is never in a garbage cycle, whose finalisers would all run at once.
    _values: ClassVar[dict[int, Any]] = {}
    _is_exiting = staticmethod(sys.is_finalizing)  # by when this module's names may be gone

    def __init__(self, value: Any) -> None:
        self._values[id(self)] = value

    @property
    def value(self) -> Any:
        """What is held."""
        return self._values[id(self)]

    def __del__(self) -> None:
        if not self._is_exiting():
            _dropped.append(self._values.pop(id(self)))
            _destroy_dropped()


def _destroy_dropped() -> None:
    while _dropped and _lock.acquire(blocking=False):
        try:
            _dropped.clear()
        finally:
            _lock.release()
