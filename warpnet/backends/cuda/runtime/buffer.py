"""A block of device memory, and the order of its uses on different streams."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from warpnet.backends.cuda.runtime.device import Device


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


class SharedBuffer(Buffer):
    """Memory that goes back to a pool, or to another library, either of which may hand it out again at once.

    A pool hands it only to work on `pool_stream`, which queues behind our own there. After a last use on any other
    stream, the device holds the memory until that use has ended.
    """

    # Those other streams, by their buffer's id. If only the buffer held its stream, the garbage collector could find
    # both in one cycle and destroy the stream first.
    _other_streams: ClassVar[dict[int, Any]] = {}

    def __init__(self, address: int, owner: object, device: "Device", pool_stream: Any = None) -> None:
        super().__init__(address, owner)
        self._device, self._pool_stream = device, pool_stream

    def use_on(self, stream: Any) -> None:
        super().use_on(stream)
        if self._pool_stream is None or stream.ptr != self._pool_stream.ptr:
            self._other_streams[id(self)] = stream
        else:
            self._other_streams.pop(id(self), None)

    def __del__(self) -> None:
        if (stream := self._other_streams.pop(id(self), None)) is not None:
            with suppress(Exception), self._device.active():  # CUDA may be gone, at exit or after a fork
                self._device.hold(self.owner, stream)
