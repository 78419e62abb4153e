"""How much host memory is left, and tensors that take theirs only as they are written."""

import ctypes
import math
import mmap
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from warpnet.backends import cgroups
from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import OutOfMemoryError

_MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE, _PAGE_READWRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4


def free_bytes() -> int:
    """The most that a new array could take: it needs both memory and addresses."""
    return min(free_memory(), _free_addresses())


def free_memory() -> int:
    """What Linux could give without swapping, within its cgroups' limits. Elsewhere, all the memory there is."""
    estimates = [sys.maxsize]
    with suppress(AttributeError, OSError, ValueError):
        estimates.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError, ValueError):
        estimates.append(_figures("/proc/meminfo")["MemAvailable:"] << 10)
    for group in cgroups.folders():
        with suppress(OSError, KeyError, ValueError):  # the limit reads "max" where there is none
            limit = int((group / "memory.max").read_text())
            estimates.append(limit - _figures(group / "memory.stat")["anon"])
    return max(min(estimates), 0)


def trim_heap() -> None:
    """Hand the system the memory that was freed, which glibc would otherwise keep."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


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


def _figures(path: str | Path) -> dict[str, int]:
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


class WindowsReservation:
    """Windows charges a whole mapping to its paging file at once, so there the two steps are separate calls."""

    def __init__(self, backend: Backend, shape: Shape, dtype: str) -> None:
        self._system, self._committed, nbytes = _kernel32(), 0, max(dtypes.nbytes(shape, dtype), 1)
        self._address = self._system.VirtualAlloc(None, nbytes, _MEM_RESERVE, _PAGE_READWRITE)
        if not self._address:
            raise OutOfMemoryError(f"cpu cannot reserve {nbytes:,} bytes")
        memory = (ctypes.c_byte * nbytes).from_address(self._address)
        weakref.finalize(memory, self._system.VirtualFree, self._address, 0, _MEM_RELEASE).atexit = False
        values = np.frombuffer(memoryview(memory), dtypes.NUMPY[dtype], math.prod(shape))
        self.tensor = Tensor(shape, dtype, backend, values)

    def release(self) -> None:
        self._system.VirtualFree(self._address, 0, _MEM_DECOMMIT)
        self._committed = 0

    def commit(self, nbytes: int) -> None:
        nbytes = min(nbytes, self.tensor.nbytes)
        if nbytes > self._committed:
            if not self._system.VirtualAlloc(self._address, nbytes, _MEM_COMMIT, _PAGE_READWRITE):
                raise OutOfMemoryError(f"cpu is out of memory: {nbytes - self._committed:,} more bytes are needed")
            self._committed = nbytes


def reserve(backend: Backend, shape: Shape, dtype: str) -> HostReservation | WindowsReservation:
    """Addresses for a tensor, which takes no memory yet."""
    return (WindowsReservation if sys.platform == "win32" else HostReservation)(backend, shape, dtype)


def _kernel32() -> Any:
    system = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
    system.VirtualAlloc.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32, ctypes.c_uint32
    system.VirtualFree.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
    system.VirtualAlloc.restype = ctypes.c_void_p
    return system
