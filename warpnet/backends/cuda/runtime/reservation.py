"""Tensors on a GPU whose addresses never change while their memory in use grows and shrinks."""

from typing import TYPE_CHECKING

from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.backends.cuda.runtime.whole_waits import Held, alone
from warpnet.core import dtypes
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import OutOfMemoryError

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend


class CudaReservation:
    """Has memory only where it has been committed.

    That goes back to the driver once the tensor, and every graph that uses it, has been dropped.
    """

    def __init__(self, backend: "CudaBackend", shape: Shape, dtype: str) -> None:
        self._backend, self.committed = backend, 0
        with backend.gpu.active():
            self._range = Held(backend.gpu.reserve(dtypes.nbytes(shape, dtype)))
        self.tensor = Tensor(shape, dtype, backend, Buffer(self._range.value.address, self._range))

    def commit(self, nbytes: int) -> None:
        nbytes = min(nbytes, self.tensor.nbytes)
        if nbytes <= self.committed:
            return
        try:
            with self._backend.gpu.active():
                self._backend.gpu.commit(self._range.value, nbytes)
        except OutOfMemoryError:
            needs = f"{nbytes - self.committed:,} more bytes are needed, and {self._backend.free_bytes():,} are free"
            raise OutOfMemoryError(f"{self._backend.name} is out of memory: {needs}") from None
        self.committed = nbytes

    def release(self) -> None:
        with self._backend.gpu.active(), alone():
            self._backend.gpu.release(self._range.value)
        self.committed = 0


class WholeReservation:
    """Takes all its memory at once, for a GPU without virtual memory management. Committing only keeps count."""

    def __init__(self, backend: "CudaBackend", shape: Shape, dtype: str) -> None:
        with backend.gpu.active():
            self.tensor, self.committed = backend.empty(shape, dtype, lasting=True), 0

    def commit(self, nbytes: int) -> None:
        if nbytes > self.tensor.nbytes:
            needs = f"{nbytes:,} bytes are needed, and {self.tensor.nbytes:,} could be set aside"
            raise OutOfMemoryError(f"{self.tensor.device} is out of memory: {needs}")
        self.committed = max(self.committed, nbytes)

    def release(self) -> None:
        self.committed = 0
