"""Runs a decoder's steps: CUDA graphs on one stream, which share one arena.

A step's input and outputs lie in pinned memory, which its own kernels read and write. Two steps may be in flight, so
there are two *lanes* of that memory, and each program has a graph for either. A program's second input, the sampler's
masks, is *late*: the graph is cut in two before the first kernel that reads it, so that the host can fill it in while
the first part runs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from warpnet.backends.cuda.compiler import compile_program
from warpnet.backends.cuda.interface.elementwise import CopyParams
from warpnet.backends.cuda.launch import Bound, Launch, is_constant
from warpnet.backends.cuda.probe import require_same_process
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.backends.cuda.target import Target, ceil_div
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
            self.arena = backend.reserve((backend.reservable_bytes() // 4,), "uint8")
            self.stream = self.device.new_stream()
            self.lanes = _Lane(self.device), _Lane(self.device)
        self.turn = 0
        self._growing = threading.Lock()

    @property
    def scratch_bytes(self) -> int:
        return self.arena.committed

    def release(self) -> None:
        self.arena.release()

    @property
    def target(self) -> Target:
        """What programs are compiled for."""
        return self._backend.target

    def graph(self, launches: Sequence[Bound]) -> Callable[..., None]:
        """As `Device.graph`."""
        return self.device.graph(launches, self.target.dependent_launch)

    def compile(self, program: Program) -> "CompiledGraphs":
        return self.plan(program)()

    def plan(self, program: Program) -> Callable[[], "CompiledGraphs"]:
        """The part of compiling that touches no GPU. The function that it gives does the rest."""
        compiled = compile_program(program, self.target)
        launches, placed = compiled.launches, compiled.arena.at(self.arena.tensor._memory.address)
        touched = [{tensor._memory for tensor in launch.tensors() if not is_constant(tensor)} for launch in launches]
        direct = _written_directly(program, launches, touched)
        late = {tensor._memory for tensor in program.inputs[1:]}
        cut = next((index for index, symbols in enumerate(touched) if symbols & late), len(launches))
        # Only the launches that write to pinned memory differ between the lanes.
        shared = [
            launch if symbols & direct else launch.bind(placed)
            for launch, symbols in zip(launches, touched, strict=True)
        ]
        parts = [shared[:cut], shared[cut:]] if late else [shared]
        constants = [tensor._memory for launch in launches for tensor in launch.tensors() if is_constant(tensor)]

        def build() -> CompiledGraphs:
            with self.device.active():
                self.device.wait(self.device.current_stream())  # for any constant that is still being computed
                graphs = [self._build(lane, program, parts, placed, direct) for lane in self.lanes]
            return CompiledGraphs(self, graphs, compiled.arena.nbytes, set(constants))

        return build

    def _build(
        self,
        lane: _Lane,
        program: Program,
        parts: Sequence[Sequence[Launch | Bound]],
        placed: dict[Symbol, int],
        direct: set[Symbol],
    ) -> _Graphs:
        """Each part begins by fetching its input, and the last ends by sending the outputs that are not `direct`."""
        inputs, outputs = program.inputs, program.outputs
        views = self._pinned_views(lane, [*inputs, *outputs])
        pinned = {tensor._memory: view.ctypes.data for tensor, view in zip((*inputs, *outputs), views, strict=True)}
        on_lane = placed | {symbol: pinned[symbol] for symbol in direct}

        def copy(symbol: Symbol, source: dict[Symbol, int], to: dict[Symbol, int]) -> Bound:
            params = CopyParams(source=source[symbol], out=to[symbol], count=ceil_div(symbol.nbytes, 16))
            return Launch("copy", params).bind()

        bound = [
            [copy(tensor._memory, pinned, placed), *(it.bind(on_lane) if isinstance(it, Launch) else it for it in part)]
            for tensor, part in zip(inputs, parts, strict=True)
        ]
        bound[-1] += [copy(tensor._memory, placed, pinned) for tensor in outputs if tensor._memory not in direct]
        return _Graphs(list(map(self.graph, bound)), views[: len(inputs)], views[len(inputs) :])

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


def _written_directly(program: Program, launches: Sequence[Launch], touched: Sequence[set[Symbol]]) -> set[Symbol]:
    """The outputs that need no copy in the arena, since only their own kernels touch them."""
    found = set()
    for output in program.outputs:
        users = [launch for launch, symbols in zip(launches, touched, strict=True) if output._memory in symbols]
        if len(users) == 1 and not users[0].stores_by_tma:
            found.add(output._memory)
    return found


class CompiledGraphs:
    """The `CompiledStep` of a GPU."""

    def __init__(
        self, runner: CudaStepRunner, graphs: list[_Graphs], scratch_bytes: int, constants: set[Buffer]
    ) -> None:
        self._runner, self.graphs, self.scratch_bytes = runner, graphs, scratch_bytes
        self._constants = constants  # the weights and the cache, which must outlive the graphs

    def start(self, array: Array) -> "PendingGraphs":
        require_same_process()
        runner = self._runner
        if self.scratch_bytes > runner.arena.committed:
            runner.arena.commit(self.scratch_bytes)
        lane, graphs = runner.lanes[runner.turn], self.graphs[runner.turn]
        if lane.busy:  # its last step was never collected
            runner.device.wait(runner.stream)
        graphs.inputs[0][...] = array
        pending = PendingGraphs(runner.device, runner.stream, lane, graphs)
        runner.turn ^= 1
        return pending


class PendingGraphs:
    """The `PendingStep` of a GPU."""

    def __init__(self, device: "Device", stream: Any, lane: _Lane, graphs: _Graphs) -> None:
        self._device, self._stream, self.lane, self._graphs = device, stream, lane, graphs
        self.late_input = graphs.inputs[1] if len(graphs.inputs) > 1 else None
        self._launch(0)
        lane.busy = True

    def resume(self) -> None:
        self._launch(1)

    def results(self) -> list[Array]:
        self._device.wait(self.lane.end)
        self.lane.busy = False
        return self._graphs.outputs

    def _launch(self, part: int) -> None:
        try:
            self._graphs.parts[part](self._stream.ptr, self.lane.end.ptr)
        except (RuntimeError, MemoryError) as error:
            raise self._device.explain(error) from error
