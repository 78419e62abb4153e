"""A program as launches with their memory planned, and its replay for `warpnet.graph`."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warpnet.backends.cuda.arena import Arena, plan_arena
from warpnet.backends.cuda.launch import Buffer, Launch, address, is_constant
from warpnet.backends.cuda.lower_quantized import QuantizedLowering
from warpnet.backends.cuda.settings import Target
from warpnet.core.program import Program
from warpnet.core.tensor import Symbol, Tensor

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend


class Compiled(NamedTuple):
    """`launches` keep the weights that they read alive."""

    launches: list[Launch]
    arena: Arena


def compile_program(program: Program, target: Target) -> Compiled:
    """The launches of `program` as one graph, and the arena that they need."""
    lowering = QuantizedLowering(target, in_graph=True)
    for op, result in program.steps:
        lowering.add(op, result)
    return Compiled(lowering.launches, arena_of(program, lowering.launches))


def arena_of(program: Program, launches: Sequence[Launch]) -> Arena:
    """The arena for `program`'s inputs and outputs, and for the temporaries of these launches of it."""
    outputs = (tensor._memory for tensor in program.outputs if not is_constant(tensor))
    return plan_arena(launches, (tensor._memory for tensor in program.inputs), outputs)


class _Instance(NamedTuple):
    arena: Buffer
    placed: dict[Symbol, int]
    launch: Callable[[int], None]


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
            arena, placed, launch = self._instances[target]
            outputs = [self._backend.empty(output.shape, output.dtype) for output in program.outputs]
            stream = device.current_stream()
            arena.use_on(stream)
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
        return _Instance(arena, placed, graph)
