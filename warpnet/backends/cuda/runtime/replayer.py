"""Replays a program of device tensors as one CUDA graph, for `warpnet.graph`."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warpnet.backends.cuda.compiler import compile_program
from warpnet.backends.cuda.launch import address, is_constant
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.backends.cuda.target import Target
from warpnet.core.program import Program
from warpnet.core.tensor import Symbol, Tensor

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend


class _Instance(NamedTuple):
    arena: Buffer
    placed: dict[Symbol, int]
    launch: Callable[[int], None]
    constants: set[Buffer]


class Replayer:
    """Copies inputs into an arena of its own, replays the graph on the current stream and copies the outputs out."""

    def __init__(self, backend: "CudaBackend", program: Program) -> None:
        self._backend = backend
        self._program = program
        self._instances: dict[Target, _Instance] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device, program, target = self._backend.gpu, self._program, self._backend.target
        with device.active(), self._lock:
            if target not in self._instances:
                self._instances[target] = self._instantiate(target)
            arena, placed, launch, constants = self._instances[target]
            outputs = [self._backend.empty(output.shape, output.dtype) for output in program.outputs]
            stream = device.current_stream()
            for memory in (arena, *constants):
                memory.use_on(stream)
            for stand_in, tensor in zip(program.inputs, inputs, strict=True):
                tensor._memory.use_on(stream)
                device.copy(address(stand_in, placed), address(tensor), tensor.nbytes, stream)
            launch(stream.ptr)
            for stand_in, tensor in zip(program.outputs, outputs, strict=True):
                tensor._memory.use_on(stream)
                device.copy(address(tensor), address(stand_in, placed), tensor.nbytes, stream)
            return outputs

    def _instantiate(self, target: Target) -> _Instance:
        device = self._backend.gpu
        launches, plan = compile_program(self._program, target)
        arena = device.allocate(plan.nbytes, lasting=True)  # freeing that waits for the device
        placed = plan.at(arena.address)
        graph = device.graph([launch.bind(placed) for launch in launches], target.dependent_launch)
        tensors = [*self._program.outputs, *(tensor for launch in launches for tensor in launch.tensors())]
        return _Instance(arena, placed, graph, {tensor._memory for tensor in tensors if is_constant(tensor)})
