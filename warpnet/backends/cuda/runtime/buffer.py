"""A block of device memory, and the order of its uses on different streams."""

from typing import Any


class Buffer:
    """Device memory, which lives as long as `owner`."""

    def __init__(self, address: int, owner: object) -> None:
        self.address = address
        self.owner = owner
        self.last_stream: Any = None

    def use_on(self, stream: Any) -> None:
        """Order the work queued on `stream` from now on after this memory's last use."""
        last, self.last_stream = self.last_stream, stream
        if last is not None and last.ptr != stream.ptr:
            stream.wait_event(last.record())
