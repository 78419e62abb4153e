"""How much host memory is left, and tensors that take theirs only as they are written."""

import math
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import OutOfMemoryError


def free_bytes() -> int:
    """The most that a new array could take: it needs both memory and addresses."""
    return min(free_memory(), _free_addresses())


def free_memory() -> int:
    """What Linux could give without swapping, within a container's limit. Elsewhere, all the memory there is."""
    estimates = [sys.maxsize]
    with suppress(AttributeError, OSError, ValueError):
        estimates.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError, ValueError):
        estimates.append(_figures("/proc/meminfo")["MemAvailable:"] << 10)
    with suppress(OSError, KeyError, ValueError):  # the limit reads "max" where there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        estimates.append(limit - _figures("/sys/fs/cgroup/memory.stat")["anon"])
    return max(min(estimates), 0)


def _free_addresses() -> int:
    """What is left of the limits that `ulimit -v` and `ulimit -d` set. They count pages that were never written."""
    estimates = [sys.maxsize]
    with suppress(ImportError, OSError):
        import resource

        pages = Path("/proc/self/statm").read_text().split()
        for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                estimates.append(limit - int(used) * resource.getpagesize())
    return max(min(estimates), 0)


def _figures(path: str) -> dict[str, int]:
    return {name: int(figure) for name, figure, *_ in map(str.split, Path(path).read_text().splitlines())}


class HostReservation:
    """The system gives a mapping its pages when they are first written, so committing only checks for room."""

    def __init__(self, backend: Backend, shape: Shape, dtype: str) -> None:
        self._committed, nbytes = 0, dtypes.nbytes(shape, dtype)
        try:
            self._mapping = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
        except OSError:
            raise OutOfMemoryError(f"cpu cannot reserve {nbytes:,} bytes; {free_bytes():,} are free") from None
        self.tensor = Tensor(shape, dtype, backend, np.frombuffer(self._mapping, dtypes.NUMPY[dtype], math.prod(shape)))

    def release(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
        self._committed = 0

    def commit(self, nbytes: int) -> None:
        more = min(nbytes, self.tensor.nbytes) - self._committed
        if more > 0:
            if more > (free := free_memory()):  # the addresses are already this tensor's
                raise OutOfMemoryError(f"cpu is out of memory: {more:,} more bytes are needed, and {free:,} are free")
            self._committed += more
