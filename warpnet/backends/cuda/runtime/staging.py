"""Copies from ordinary host memory through pinned memory, which a GPU reads several times faster."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from warpnet.core.dtypes import Array

if TYPE_CHECKING:
    from warpnet.backends.cuda.runtime.device import Device

_PIECE_BYTES = 16 << 20
_LEAST_STAGED_BYTES = 4 << 20  # once the pinned memory exists; allocating it costs more than a small model gains


class Uploader:
    """Sends a large array in pieces, staging each while the last is on its way."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._pinned: Array | None = None
        self._lock = threading.Lock()

    def upload(self, to: int, array: Array, stream: Any) -> None:
        """Copy contiguous `array` to an address, and wait for that. Call it while the device is active."""
        device = self._device
        if array.nbytes < (2 * _PIECE_BYTES if self._pinned is None else _LEAST_STAGED_BYTES):
            device.copy(to, array.ctypes.data, array.nbytes, stream)
            return device.wait(stream)
        source = array.reshape(-1).view(np.uint8)
        with self._lock:
            if self._pinned is None:
                self._pinned = device.allocate_pinned(2 * _PIECE_BYTES)
            try:
                for start in range(0, source.size, _PIECE_BYTES):
                    piece = source[start : start + _PIECE_BYTES]
                    staged = self._pinned[start % (2 * _PIECE_BYTES) :][: piece.size]
                    device.stage(staged, piece)
                    device.wait(stream)  # for the piece before, whose half is written next
                    device.copy(to + start, staged.ctypes.data, piece.size, stream)
            finally:
                device.wait(stream)
