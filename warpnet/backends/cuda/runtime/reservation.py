"""A tensor on a GPU that has all its addresses, and memory only where it has been committed."""

from typing import TYPE_CHECKING

from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.core import dtypes
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import OutOfMemoryError

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend


class CudaReservation:
    """The memory goes back to the driver once the tensor, and every graph that uses it, has been dropped."""

    def __init__(self, backend: "CudaBackend", shape: Shape, dtype: str) -> None:
        self._backend, self.committed = backend, 0
        with backend.gpu.active():
            self._range = backend.gpu.reserve(dtypes.nbytes(shape, dtype))
        self.tensor = Tensor(shape, dtype, backend, Buffer(self._range.address, self._range))

    def commit(self, nbytes: int) -> None:
        nbytes = min(nbytes, self.tensor.nbytes)
        if nbytes <= self.committed:
            return
        try:
            with self._backend.gpu.active():
                self._backend.gpu.commit(self._range, nbytes)
        except OutOfMemoryError:
            needs = f"{nbytes - self.committed:,} more bytes are needed, and {self._backend.free_bytes():,} are free"
            raise OutOfMemoryError(f"{self._backend.name} is out of memory: {needs}") from None
        self.committed = nbytes

    def release(self) -> None:
        with self._backend.gpu.active():
            self._backend.gpu.release(self._range)
        self.committed = 0
