"""Peak memory of the host process and of the GPU."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_S = 0.02


def peak_host_mb() -> float:
    """The most memory that this process has held, or NaN where the kernel does not say."""
    with open("/proc/self/status") as file:  # getrusage would count the parent's peak too
        return next((int(line.split()[1]) * 1024 / 1e6 for line in file if line.startswith("VmHWM:")), math.nan)


def free_bytes(device: str) -> int:
    """The free memory of the GPU as its driver counts it, or of the host for "cpu"."""
    if device == "cpu":
        import psutil

        return psutil.virtual_memory().available
    import cupy

    return cupy.cuda.runtime.memGetInfo()[0]


class MemoryUse:
    """How far a device's free memory fell, whichever process took it."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._free_at_start = free_bytes(device)
        self._readings: list[tuple[float, int]] = []

    def read(self) -> None:
        """Take one reading."""
        self._readings.append((time.monotonic(), free_bytes(self._device)))

    def peak_mb(self, until: float = math.inf) -> float:
        """The largest fall, up to this `time.monotonic()`."""
        return max([0, *(self._free_at_start - free for when, free in self._readings if when <= until)]) / 1e6


@contextmanager
def watch(device: str, poll_s: float = _POLL_S) -> Iterator[MemoryUse]:
    """Read the device's free memory throughout the block."""
    use = MemoryUse(device)
    done = threading.Event()

    def poll() -> None:
        while not done.wait(poll_s):
            use.read()

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield use
    finally:
        done.set()
        thread.join()
        use.read()
