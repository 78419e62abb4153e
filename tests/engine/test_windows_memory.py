"""The CPU's cache on a stand-in for Windows, where touching a page that was only reserved ends the process."""

import ctypes
import mmap
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import warpnet as wn
from warpnet.backends.numpy import memory

ROOT = Path(__file__).parents[2]


class Kernel32:
    """VirtualAlloc and VirtualFree, over mappings without access."""

    def __init__(self):
        self.mappings, self.committed, self.most_committed = {}, {}, 0

    def VirtualAlloc(self, address, nbytes, kind, _):
        if kind == 0x2000:
            mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_byte.from_buffer(mapping))
            self.mappings[address] = mapping
            self.VirtualFree(address, 0, 0x4000)
        else:
            self._protect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)
            self.committed[address] = nbytes
            self.most_committed = max(self.most_committed, sum(self.committed.values()))
        return address

    def VirtualFree(self, address, _, kind):
        self._protect(address, len(self.mappings[address]), 0)
        self.committed[address] = 0

    def _protect(self, address, nbytes, access):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), access) == 0


def main():
    def reply():
        model = wn.load(ROOT / "tests/data/tiny/decoders/llama", "cpu")
        return model.generate([1, 2, 3] * 23, max_new_tokens=8).token_ids

    expected, system = reply(), Kernel32()
    memory.sys, memory._kernel32 = SimpleNamespace(platform="win32", maxsize=sys.maxsize), lambda: system
    assert reply() == expected
    assert 0 < system.most_committed < sum(map(len, system.mappings.values())) / 2


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs mprotect")
def test_the_cache_commits_only_the_pages_that_it_uses():
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
