"""Runs a decoder's steps: CUDA graphs on one stream, which share one arena.

A step's input and outputs lie in pinned memory, which its own kernels read and write. Two steps may be in flight, so
there are two *lanes* of that memory, and each program has a graph for either. A program's second input, the sampler's
masks, is *late*: the graph is cut in two before the first kernel that reads it, so that the host can fill it in while
the first part runs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from warpnet.backends.cuda.compiler import Compiled, compile_program
from warpnet.backends.cuda.interface.elementwise import CopyParams
from warpnet.backends.cuda.launch import Bound, Launch
from warpnet.backends.cuda.probe import require_same_process
from warpnet.backends.cuda.runtime.reservation import CudaReservation
from warpnet.backends.planning.arena import aligned
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.program import Program
from warpnet.core.tensor import Symbol, Tensor

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend
    from warpnet.backends.cuda.runtime.device import Device

_PINNED_BYTES = 1 << 20  # at first; taking more is a slow call to the driver


class _Lane:
    def __init__(self, device: "Device") -> None:
        self.pinned = device.allocate_pinned(_PINNED_BYTES)
        self.end = device.new_event()
        self.busy = False


class _Graphs(NamedTuple):
    """A program on one lane. The arrays are views of pinned memory."""

    parts: list[Callable[..., None]]
    inputs: list[Array]
    outputs: list[Array]


class CudaStepRunner:
    """The `StepRunner` of a GPU. Its arena is a reservation, so graphs stay valid as it grows or is released."""

    def __init__(self, backend: "CudaBackend") -> None:
        self._backend, self.device = backend, backend.gpu
        with self.device.active():
            self.arena = CudaReservation(backend, (self.device.total_bytes(),), "uint8")
            self.stream = self.device.new_stream()
            self.lanes = _Lane(self.device), _Lane(self.device)
        self.turn = 0
        self._growing = threading.Lock()

    @property
    def scratch_bytes(self) -> int:
        return self.arena.committed

    def release(self) -> None:
        self.arena.release()

    def compile(self, program: Program) -> "_CompiledStep":
        device, target = self.device, self._backend.target
        compiled = compile_program(program, target)
        placed = compiled.arena.at(self.arena.tensor._memory.address)
        in_place = _in_place(program, compiled.launches)
        # Only the launches that touch pinned memory differ between the lanes.
        shared = [None if _touches(launch, in_place) else launch.bind(placed) for launch in compiled.launches]
        with device.active():
            device.wait(device.current_stream())  # for any constant that is still being computed
            graphs = [self._build(lane, program, compiled, placed, in_place, shared) for lane in self.lanes]
        return _CompiledStep(self, compiled, graphs)

    def _build(
        self,
        lane: _Lane,
        program: Program,
        compiled: Compiled,
        placed: dict[Symbol, int],
        in_place: set[Symbol],
        shared: Sequence[Bound | None],
    ) -> _Graphs:
        inputs, outputs = program.inputs, program.outputs
        views = self._pinned_views(lane, [*inputs, *outputs])
        pinned = {tensor._memory: view.ctypes.data for tensor, view in zip((*inputs, *outputs), views, strict=True)}
        on_lane = placed | {symbol: pinned[symbol] for symbol in in_place}

        def copy(symbol: Symbol, source: dict[Symbol, int], to: dict[Symbol, int]) -> Bound:
            return Launch(
                "copy", CopyParams(source=source[symbol], out=to[symbol], count=-(-symbol.nbytes // 16))
            ).bind()

        parts = [[copy(inputs[0]._memory, pinned, placed)]]
        late = {tensor._memory for tensor in inputs[1:]}
        for launch, bound in zip(compiled.launches, shared, strict=True):
            if bound is None and len(parts) == 1 and _touches(launch, late):
                parts.append([])
            parts[-1].append(bound or launch.bind(on_lane))
        parts[-1] += [copy(tensor._memory, placed, pinned) for tensor in outputs if tensor._memory not in in_place]
        graphs = [self.device.graph(part, self._backend.target.dependent_launch) for part in parts]
        return _Graphs(graphs, views[: len(inputs)], views[len(inputs) :])

    def _pinned_views(self, lane: _Lane, tensors: Sequence[Tensor]) -> list[Array]:
        """Graphs that were built on a smaller block keep that one alive through their views."""
        with self._growing:
            if (needed := sum(aligned(tensor.nbytes) for tensor in tensors)) > lane.pinned.nbytes:
                lane.pinned = self.device.allocate_pinned(max(needed, 2 * lane.pinned.nbytes))
            rest, views = lane.pinned, []
        for tensor in tensors:
            views.append(rest[: tensor.nbytes].view(dtypes.NUMPY[tensor.dtype]).reshape(tensor.shape))
            rest = rest[aligned(tensor.nbytes) :]
        return views


def _in_place(program: Program, launches: Sequence[Launch]) -> set[Symbol]:
    """What needs no copy in the arena: the late input, and each output that only its own kernel touches."""
    found = {tensor._memory for tensor in program.inputs[1:]}
    for output in program.outputs:
        users = [launch for launch in launches if _touches(launch, {output._memory})]
        if len(users) == 1 and not users[0].stores_by_tma:
            found.add(output._memory)
    return found


def _touches(launch: Launch, symbols: set[Symbol]) -> bool:
    return any(tensor._memory in symbols for tensor in launch.tensors())


class _CompiledStep:
    def __init__(self, runner: CudaStepRunner, compiled: Compiled, graphs: list[_Graphs]) -> None:
        self._runner, self._graphs = runner, graphs
        self._launches = compiled.launches  # which keep the weights and the cache alive
        self.scratch_bytes = compiled.arena.nbytes

    def start(self, array: Array) -> "_PendingStep":
        require_same_process()
        runner = self._runner
        if self.scratch_bytes > runner.arena.committed:
            runner.arena.commit(self.scratch_bytes)
        lane, graphs = runner.lanes[runner.turn], self._graphs[runner.turn]
        if lane.busy:  # its last step was never collected
            runner.device.wait(runner.stream)
        graphs.inputs[0][...] = array
        pending = _PendingStep(runner.device, runner.stream, lane, graphs)
        runner.turn ^= 1
        return pending


class _PendingStep:
    def __init__(self, device: "Device", stream: Any, lane: _Lane, graphs: _Graphs) -> None:
        self._device, self._stream, self._lane, self._graphs = device, stream, lane, graphs
        self.late_input = graphs.inputs[1] if len(graphs.inputs) > 1 else None
        self._launch(0)
        lane.busy = True

    def resume(self) -> None:
        self._launch(1)

    def results(self) -> list[Array]:
        self._device.wait(self._lane.end)
        self._lane.busy = False
        return self._graphs.outputs

    def _launch(self, part: int) -> None:
        try:
            self._graphs.parts[part](self._stream.ptr, self._lane.end.ptr)
        except (RuntimeError, MemoryError) as error:
            raise self._device.explain(error) from error
