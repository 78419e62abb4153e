"""The `Backend` of one GPU. Eager ops run on CuPy's current stream, with memory from CuPy's pool."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from warpnet.backends.cuda.compiler import lower
from warpnet.backends.cuda.launch import Launch, address
from warpnet.backends.cuda.ops.views import gather_view
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.backends.cuda.runtime.replayer import Replayer
from warpnet.backends.cuda.runtime.reservation import CudaReservation, WholeReservation
from warpnet.backends.cuda.runtime.runner import CudaRunner
from warpnet.backends.cuda.runtime.staging import Uploader
from warpnet.backends.cuda.runtime.steps import CudaStepRunner
from warpnet.backends.cuda.target import Target
from warpnet.backends.numpy.memory import free_memory
from warpnet.core import dtypes
from warpnet.core.axes import is_contiguous
from warpnet.core.backend import DLPACK_CUDA, Traits
from warpnet.core.dtypes import Array
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.ops import Op, Quantize
from warpnet.core.program import Program
from warpnet.core.tensor import Shape, Symbol, Tensor

if TYPE_CHECKING:
    from warpnet.backends.cuda.runtime.device import Device


class CudaBackend:
    """A tensor's memory is a `Buffer`. An `integrated` GPU, such as a Jetson's, uses the host's memory."""

    traits = Traits(
        pads_to_buckets=True,
        runs_ahead=True,
        shares_host_memory=False,
        prefers_16_bits=True,
        batch_tokens=16384,
        step_tokens=8192,
        shared_step_tokens=4096,
        step_sequences=512,
        ridge_rows=256,
        cache_growth_bytes=64 << 20,
        headroom_bytes=1 << 30,
    )

    def __init__(
        self,
        gpu: "Device",
        multiprocessors: int,
        *,
        hopper: bool,
        dependent_launch: bool = True,
        virtual_memory: bool = True,
        integrated: bool = False,
    ) -> None:
        self.gpu = gpu
        self.name = f"cuda:{gpu.index}"
        self._multiprocessors = multiprocessors
        self._hopper, self._dependent_launch, self._integrated = hopper, dependent_launch, integrated
        self._cluster_room = gpu.cluster_room() if hopper else ()
        self._uploader = Uploader(gpu)
        self._whole: weakref.WeakSet[WholeReservation] = weakref.WeakSet()
        if not virtual_memory:
            self.traits = replace(self.traits, reserves_lazily=False)

    @property
    def target(self) -> Target:
        """What the card offers and `use_kernels` allows."""
        choice = KERNEL_CHOICE.get()
        dependent_launch = self._hopper and self._dependent_launch and choice.dependent_launch
        return Target(
            self._multiprocessors, self._hopper and choice.hopper, dependent_launch, self._cluster_room, choice.wmma
        )

    @property
    def kernel_set(self) -> str:
        """`"hopper"` or `"portable"`."""
        return "hopper" if self.target.hopper else "portable"

    def empty(self, shape: Shape, dtype: str, *, lasting: bool = False) -> Tensor:
        """A tensor of arbitrary bits. Call it while the device is active."""
        return Tensor(shape, dtype, self, self.gpu.allocate(dtypes.nbytes(shape, dtype), lasting=lasting))

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        with self.gpu.active():
            tensor = self.empty(array.shape, dtypes.NAMES[array.dtype], lasting=lasting)
            # The upload is waited for, since the array may be pinned and change, and any stream may use the tensor.
            self._uploader.upload(address(tensor), np.ascontiguousarray(array), self.gpu.current_stream())
            return tensor

    def upload_parts(self, shape: Shape, dtype: str, parts: Iterable[Array]) -> Tensor:
        with self.gpu.active():
            tensor, offset = self.empty(shape, dtype, lasting=True), 0
            for part in parts:
                self._uploader.upload(address(tensor) + offset, part, self.gpu.current_stream())
                offset += part.nbytes
            return tensor

    def download(self, tensor: Tensor) -> Array:
        array = np.empty(tensor.shape, dtypes.NUMPY[tensor.dtype])
        with self.gpu.active():
            stream = self.gpu.current_stream()
            tensor._memory.use_on(stream)
            self.gpu.copy(array.ctypes.data, address(tensor), array.nbytes, stream)
            self.gpu.wait(stream)
        return array

    def execute(self, op: Op) -> list[Tensor]:
        makes_weights = isinstance(op, Quantize)
        with self.gpu.active():
            results = [self.empty(shape, dtype, lasting=makes_weights) for shape, dtype in op.check()]
            self._launch(lower([(op, results)], (), self.target, in_graph=False)[0])
        return results

    def _launch(self, launches: Sequence[Launch]) -> None:
        stream = self.gpu.current_stream()
        scratch: dict[Symbol, Buffer] = {}
        for memory in {tensor._memory for launch in launches for tensor in launch.tensors()}:
            if isinstance(memory, Symbol):
                scratch[memory] = self.gpu.allocate(memory.nbytes)
            else:
                memory.use_on(stream)
        placed = {symbol: buffer.address for symbol, buffer in scratch.items()}
        self.gpu.launch([launch.bind(placed) for launch in launches], stream)

    def replayer(self, program: Program) -> Replayer:
        return Replayer(self, program)

    def runner(self, function: Callable[..., Tensor]) -> CudaRunner:
        return CudaRunner(self, function)

    def step_runner(self) -> CudaStepRunner:
        return CudaStepRunner(self)

    def reserve(self, shape: Shape, dtype: str) -> CudaReservation | WholeReservation:
        if self.traits.reserves_lazily:
            return CudaReservation(self, shape, dtype)
        self._whole.add(whole := WholeReservation(self, shape, dtype))
        return whole

    def reservable_bytes(self) -> int:
        if not self.traits.reserves_lazily:
            return self.free_bytes() * 3 // 4
        with self.gpu.active():  # addresses cost nothing, and several reservations may each want all the memory
            return 4 * self.gpu.total_bytes()

    def committable_bytes(self) -> int:
        return self.free_bytes() + sum(whole.tensor.nbytes - whole.committed for whole in self._whole)

    def free_bytes(self) -> int:
        if self._integrated:  # the driver counts the page cache as used, although the system would give it up
            return free_memory()
        with self.gpu.active():
            return self.gpu.free_bytes()

    def dlpack_device(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.gpu.index

    def to_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        with self.gpu.active():
            tensor._memory.use_on(self.gpu.current_stream())
            return self.gpu.lend(tensor._memory, address(tensor), tensor.shape, tensor.dtype, options)

    def from_dlpack(self, source: Any) -> Tensor:
        with self.gpu.active():
            memory, shape, strides, dtype = self.gpu.borrow(source)
            memory.use_on(self.gpu.current_stream())
            tensor = Tensor(shape, dtypes.resolve(dtype), self, memory)
            if is_contiguous(shape, strides):
                return tensor
            out = self.empty(shape, tensor.dtype)
            self._launch([gather_view(out, tensor, strides)])
            return out
