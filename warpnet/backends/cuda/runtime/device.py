"""One GPU's memory, streams and launches. This is the only module that imports CuPy, which does no arithmetic."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvtx, runtime

from warpnet.backends.cuda.launch import Bound
from warpnet.backends.cuda.probe import require_same_process
from warpnet.backends.cuda.runtime.buffer import Buffer, SharedBuffer
from warpnet.backends.cuda.runtime.whole_waits import Held
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Shape
from warpnet.errors import DeviceError, OutOfMemoryError, WarpNetError

_MEMORY_ALLOCATION, _NOT_READY = 2, 600  # cudaErrorMemoryAllocation and cudaErrorNotReady


class Device:
    """Streams are CuPy's objects. Use every method inside `active`, but for `wait` and a graph's launch."""

    def __init__(self, index: int, kernels: ModuleType) -> None:
        self.index = index
        self._kernels = kernels
        self._held: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this GPU current, and turn CUDA's failures into ours."""
        require_same_process()
        try:
            self._adopt_thread()
            with cupy.cuda.Device(self.index):
                yield
        except WarpNetError:
            raise
        except (RuntimeError, MemoryError) as error:
            raise self.explain(error) from error

    def _adopt_thread(self) -> None:
        """CUDA gives a thread that has no device the first one, and opens a context there; so give it this one."""
        if not self._kernels.thread_has_context():
            runtime.setDevice(self.index)

    def explain(self, error: Exception) -> DeviceError:
        """Our error for one of CUDA's."""
        if isinstance(error, MemoryError) or getattr(error, "status", None) == _MEMORY_ALLOCATION:
            return OutOfMemoryError(f"cuda:{self.index} is out of memory ({error}); free some, or use smaller inputs")
        return DeviceError(f"cuda:{self.index} failed: {error}")

    def allocate(self, nbytes: int, *, lasting: bool = False) -> Buffer:
        """Memory from CuPy's pool, ordered by the current stream; or, if `lasting`, from the driver itself."""
        self._drop_finished()
        nbytes = max(nbytes + -nbytes % 16, 16)  # kernels read whole vectors, and a null pointer is an absent operand
        if not lasting:
            memory = cupy.cuda.alloc(nbytes)
            return SharedBuffer(memory.ptr, memory, self, pool_stream=self.current_stream())
        try:
            memory = cupy.cuda.Memory(nbytes)
        except runtime.CUDARuntimeError:
            cupy.get_default_memory_pool().free_all_blocks()
            memory = cupy.cuda.Memory(nbytes)
        return Buffer(memory.ptr, Held(memory))

    def allocate_pinned(self, nbytes: int) -> Array:
        """Bytes on the host that kernels can reach at the same address."""
        memory = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable)
        block: Any = (ctypes.c_uint8 * nbytes).from_address(memory.ptr)
        block.owner = Held(memory)
        return np.frombuffer(block, np.uint8)

    def reserve(self, nbytes: int) -> Any:
        """A range of addresses without memory, which starts at its `address` and lives as long as the object."""
        return self._kernels.Reservation(self.index, nbytes)

    def commit(self, reserved: Any, nbytes: int) -> None:
        """Give memory to at least the first `nbytes` of a range."""
        try:
            reserved.commit(nbytes)
        except MemoryError:
            cupy.get_default_memory_pool().free_all_blocks()
            reserved.commit(nbytes)

    def release(self, reserved: Any) -> None:
        """Wait for the device, and take all memory from a range."""
        reserved.release()

    def total_bytes(self) -> int:
        """All of the card's memory."""
        return int(runtime.memGetInfo()[1])

    def free_bytes(self) -> int:
        """What the driver has left, and what the pool would give back to it."""
        return int(runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())

    def cluster_room(self) -> tuple[int, ...]:
        """For each size of cluster from 0 to 8, the SMs that such clusters can fill at once. Needs Hopper."""
        with self.active():
            return (0, *(self._kernels.cluster_room(self.index, size) for size in range(1, 9)))

    def current_stream(self) -> Any:
        """The stream that this thread has made current in CuPy."""
        return cupy.cuda.get_current_stream()

    def new_stream(self) -> Any:
        """A stream that does not wait for the default one."""
        return cupy.cuda.Stream(non_blocking=True)

    def new_event(self) -> Any:
        """An event that only orders work, and keeps no time."""
        return cupy.cuda.Event(disable_timing=True)

    def wait(self, stream: Any) -> None:
        """Block until a stream has finished its work, or an event has been reached."""
        try:
            self._adopt_thread()
            stream.synchronize()
        except RuntimeError as error:
            raise self.explain(error) from error

    def has_ended(self, work: Any) -> bool:
        """Whether `wait` would return at once. Unlike CuPy's `done`, it raises if the GPU has failed."""
        status = (runtime.eventQuery if isinstance(work, cupy.cuda.Event) else runtime.streamQuery)(work.ptr)
        if status not in (0, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return not status

    def copy(self, to: int, source: int, nbytes: int, stream: Any) -> None:
        """Copy between any two addresses. Pageable host memory has been read, or written, when this returns."""
        if nbytes:
            runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, stream.ptr)

    def stage(self, pinned: Array, array: Array) -> None:
        """Copy a contiguous array to the start of pinned memory, with several threads if it is large."""
        self._kernels.copy_on_host(pinned.ctypes.data, array.ctypes.data, array.nbytes)

    def launch(self, launches: Sequence[Bound], stream: Any) -> None:
        """Queue `launches` on a stream, one after another."""
        self._kernels.launch(self.index, launches, stream.ptr)

    def graph(self, launches: Sequence[Bound], dependent: bool) -> Callable[..., None]:
        """A function that runs `launches` as one CUDA graph, on a stream's handle, then records an event's if given."""
        launch: Callable[..., None] = self._kernels.Graph(self.index, launches, dependent).launch
        return launch

    def begin_capture(self, stream: Any) -> None:
        """Note the work that is queued on a stream from now on, in place of running it."""
        stream.begin_capture(runtime.streamCaptureModeRelaxed)

    def end_capture(self, stream: Any) -> Callable[..., None]:
        """The work that was noted, as `graph` gives it."""
        graph = stream.end_capture()

        def launch(handle: int, event: int) -> None:
            with self.active():
                runtime.graphLaunch(graph.graphExec, handle)
                runtime.eventRecord(event, handle)

        return launch

    @contextmanager
    def nvtx_range(self, name: str) -> Iterator[None]:
        """Name the block's launches for Nsight."""
        nvtx.RangePush(name)
        try:
            yield
        finally:
            nvtx.RangePop()

    def lend(self, buffer: Buffer, address: int, shape: Shape, dtype: str, options: dict[str, Any]) -> Any:
        """A DLPack capsule of part of `buffer`; the consumer's stream waits for the current one."""
        memory = cupy.cuda.UnownedMemory(address, dtypes.nbytes(shape, dtype), buffer, self.index)
        return cupy.ndarray(shape, dtypes.NUMPY[dtype], cupy.cuda.MemoryPointer(memory, 0)).__dlpack__(**options)

    def borrow(self, source: Any) -> tuple[Buffer, Shape, Shape, np.dtype[Any]]:
        """The memory, shape, strides in elements and dtype of a DLPack array; the current stream waits for it."""
        array = source if isinstance(source, cupy.ndarray) else cupy.from_dlpack(source)
        strides = tuple(stride // array.dtype.itemsize for stride in array.strides)
        return SharedBuffer(array.data.ptr, array, self), array.shape, strides, array.dtype

    def hold(self, owner: object, stream: Any) -> None:
        """Keep `owner` alive until the work that is now queued on `stream` has ended."""
        self._held.append((stream.record(), owner))
        self._drop_finished()

    def _drop_finished(self) -> None:
        with suppress(IndexError):
            while True:
                held = self._held.popleft()
                if not held[0].done:
                    return self._held.appendleft(held)
