"""NCCL's all-reduce among the GPUs of one process.

The library is called directly, since CuPy's wrapper destroys a communicator when it is collected, which waits for ever
once a GPU has failed.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warpnet.backends.cuda import probe
from warpnet.errors import DeviceError

_FILE = "libnccl.so.2"
_FLOAT32, _SUM = 7, 0  # in ncclDataType_t and ncclRedOp_t
# An arena's memory comes and goes, and only its own GPU can reach it. So NCCL must neither register it when a graph is
# captured, nor write to it from another GPU.
_SETTINGS = {"NCCL_GRAPH_REGISTER": "0", "NCCL_P2P_DIRECT_DISABLE": "1"}


@cache
def library() -> Any:
    """That of NVIDIA's wheel, or else the system's."""
    os.environ.update(_SETTINGS)
    wheel = find_spec("nvidia") and find_spec("nvidia.nccl")
    folders = (wheel.submodule_search_locations or []) if wheel else []
    path = next((path for folder in folders if (path := Path(folder, "lib", _FILE)).exists()), _FILE)
    try:
        nccl = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(
            f"splitting a model among GPUs needs NCCL, which does not load ({error}); "
            f"run: pip install nvidia-nccl-cu{probe.extension().cuda_version // 1000}"
        ) from error
    pointer, number = ctypes.c_void_p, ctypes.c_int
    nccl.ncclAllReduce.argtypes = pointer, pointer, ctypes.c_size_t, number, number, pointer, pointer
    nccl.ncclCommAbort.argtypes = (pointer,)
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    return nccl


class Communicators:
    """One for each of some GPUs. They last as long as the process, unless they are aborted."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._nccl, count = library(), len(indices)
        self._handles = (ctypes.c_void_p * count)()
        self._check(self._nccl.ncclCommInitAll(self._handles, count, (ctypes.c_int * count)(*indices)))

    def all_reduce(self, count: int, calls: Sequence[tuple[int, int, int]]) -> None:
        """Queue a sum of `count` floats. `calls` has each GPU's input address, output address and stream."""
        self._check(self._nccl.ncclGroupStart())
        statuses = [
            self._nccl.ncclAllReduce(source, out, count, _FLOAT32, _SUM, handle, stream)
            for handle, (source, out, stream) in zip(self._handles, calls, strict=True)
        ]
        for status in (*statuses, self._nccl.ncclGroupEnd()):
            self._check(status)

    def abort(self, position: int) -> None:
        """Make one GPU's sums give up at once. The call itself may then wait for as long as a graph holds them."""
        self._nccl.ncclCommAbort(self._handles[position])

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"NCCL failed: {self._nccl.ncclGetErrorString(status).decode()}")
