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

    # Each buffer's last stream, by the buffer's id. If only the buffer held its stream, the garbage collector could
    # find both in one cycle and destroy the stream first.
    _kept_streams: ClassVar[dict[int, Any]] = {}

    def __init__(self, address: int, owner: object, device: "Device", pool_stream: Any = None) -> None:
        super().__init__(address, owner)
        self._device, self._pool_stream = device, pool_stream

    def use_on(self, stream: Any) -> None:
        self._kept_streams[id(self)] = stream
        super().use_on(stream)

    def __del__(self) -> None:
        last, own = self._kept_streams.pop(id(self), None), self._pool_stream
        if last is not None and (own is None or last.ptr != own.ptr):
            with suppress(Exception), self._device.active():  # CUDA may be gone, at exit or after a fork
                self._device.hold(self.owner, last)
