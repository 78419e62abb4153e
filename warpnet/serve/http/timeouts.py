"""Drops connections whose client has stalled. uvicorn itself times only the silence after a response."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

_CHECK_SECONDS = 0.25


class StallWatch:
    """Looks at uvicorn's `connections` a few times a second, so that a request pays nothing for its timeouts."""

    def __init__(self, connections: Collection[Any], timeout: float) -> None:
        self._connections = connections
        self.timeout = timeout
        self._waits: dict[Any, tuple[object, float]] = {}  # by connection: what it waits for, and since when

    async def run(self) -> None:
        """Check until cancelled."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._check(time.monotonic())

    def drop_unread(self) -> None:
        """Drop every connection that has unsent output, however briefly it has had it."""
        for connection in list(self._connections):
            if connection.transport.get_write_buffer_size():
                connection.transport.abort()

    def _check(self, now: float) -> None:
        waits = {}
        for connection in list(self._connections):
            wait = _wait_for_client(connection)
            if wait is None:
                continue
            earlier, since = self._waits.get(connection, (None, now))
            if wait != earlier:
                since = now
            waits[connection] = wait, since
            if now - since >= self.timeout:
                connection.transport.abort()  # `close` would wait for the client to read
        self._waits = waits


def _wait_for_client(connection: Any) -> object:
    """None unless the server is waiting for the client. Otherwise a value that changes if the client makes progress.

    Bytes that do not complete a request's headers are no progress, nor is the rest of a body that has been refused.
    """
    request = getattr(connection, "cycle", None)
    if unsent := connection.transport.get_write_buffer_size():
        return id(request), unsent
    if not hasattr(connection, "cycle"):
        return None  # a WebSocket, which uvicorn pings
    if request is not None and not request.response_complete:
        return None  # its handler is at work, and `read_body` has a timeout
    if connection.timeout_keep_alive_task is not None:
        return None  # silent since its last response, which uvicorn times
    return id(request), 0
