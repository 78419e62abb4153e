"""Runs a model from host arrays to a host array, as one CUDA graph for each shape.

There are two lanes, each a stream with its own arena, pinned memory and graphs. One lane's upload and download thus
run under the other's kernels, and no event is needed between them. The second lane is set up only once submissions
overlap.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpnet.backends.cuda.compiler import Compiled, compile_program
from warpnet.backends.cuda.interface.elementwise import CopyParams
from warpnet.backends.cuda.launch import Launch, address, is_constant, scratch
from warpnet.backends.cuda.ops.linear.fold import NormFolder
from warpnet.backends.cuda.probe import require_same_process
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.backends.planning.arena import aligned
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.ops import Map
from warpnet.core.program import Program, record
from warpnet.core.tensor import Tensor
from warpnet.errors import OutOfMemoryError

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend
    from warpnet.backends.cuda.runtime.device import Device

_MAX_GRAPHS = 256
# Up to this many bytes, the graph's own kernels read the input from pinned memory and write the output to it.
# That saves two calls and two hand-overs to the DMA engine, which dominate a small batch's transfers.
_DIRECT_BYTES = 256 * 1024


class _Plan(NamedTuple):
    compiled: Compiled
    inputs: tuple[Tensor, ...]
    output: Tensor
    dependent: bool


class _Graph(NamedTuple):
    launch: Callable[..., None]
    inputs: list[Array]  # views of pinned memory, as is the output
    output: Array
    uploads: list[int]  # where each input goes, unless the graph fetches them
    download: int | None  # where the output is copied from, unless the graph writes it to pinned memory
    keep_alive: tuple[Buffer, _Plan]


class _Pending:
    """An output that lies in a lane's pinned memory until its owner, or the lane's next submission, moves it out."""

    def __init__(self, device: "Device", stream: Any, output: Array) -> None:
        self._device = device
        self._stream = stream
        self._output = output
        self._lock = threading.Lock()
        self.collected = False

    def result(self) -> Array:
        with self._lock:
            if not self.collected:
                self._device.wait(self._stream)
                self._output = self._output.copy()
                self.collected = True
        return self._output


def _remember(recent: "OrderedDict[Hashable, Any]", key: Hashable, value: Any) -> None:
    recent[key] = value
    if len(recent) > _MAX_GRAPHS:
        recent.popitem(last=False)


def _may_store_to_host(launch: Launch, output: Tensor) -> bool:
    return not launch.stores_by_tma and any(tensor._memory is output._memory for tensor in launch.outputs())


class _Lane:
    """A stream with its arena, pinned memory for one submission, and the graphs that use them.

    A graph keeps the memory that it was built on. That grows by doubling, so the old blocks are under half of all.
    """

    def __init__(self, device: "Device") -> None:
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self.pending: _Pending | None = None
        self.stream = device.new_stream()
        self._device = device
        self._arena, self._arena_bytes = Buffer(0, None), 0
        self._pinned = device.allocate_pinned(_DIRECT_BYTES)

    def _make_room(self, nbytes: int) -> None:
        if nbytes <= self._arena_bytes:
            return
        try:
            self._replace_arena(max(nbytes, 2 * self._arena_bytes))
        except OutOfMemoryError:  # it may still fit without room to spare, and without the older graphs
            self.graphs.clear()
            self._arena, self._arena_bytes = Buffer(0, None), 0
            self._replace_arena(nbytes)

    def _replace_arena(self, nbytes: int) -> None:
        with self._device.active():
            self._arena, self._arena_bytes = self._device.allocate(nbytes, lasting=True), nbytes

    def build(self, plan: _Plan) -> _Graph:
        device, (launches, arena), output = self._device, plan.compiled, plan.output
        in_bytes = sum(aligned(tensor.nbytes) for tensor in plan.inputs)
        self._make_room(arena.nbytes)
        memory = self._arena
        direct_in = 0 < in_bytes <= _DIRECT_BYTES and bool(launches)
        if (needed := in_bytes + output._memory.nbytes) > self._pinned.nbytes:
            self._pinned = device.allocate_pinned(max(needed, 2 * self._pinned.nbytes))
        pinned, placed = self._pinned.ctypes.data, arena.at(memory.address)

        direct_out = output._memory.nbytes <= _DIRECT_BYTES and bool(launches)
        direct_out = direct_out and _may_store_to_host(launches[-1], output)
        if direct_out:
            placed[output._memory] = pinned + in_bytes
        bound = [launch.bind(placed) for launch in launches]
        if direct_in:
            bound.insert(0, Launch("copy", CopyParams(source=pinned, out=memory.address, count=in_bytes // 16)).bind())
        return _Graph(
            device.graph(bound, plan.dependent),
            [self._view(tensor, arena.offsets[tensor._memory]) for tensor in plan.inputs],
            self._view(output, address(output, {output._memory: in_bytes})),
            [address(tensor, placed) for tensor in plan.inputs if not direct_in],
            None if direct_out else address(output, placed),
            (memory, plan),
        )

    def _view(self, tensor: Tensor, start: int) -> Array:
        return self._pinned[start : start + tensor.nbytes].view(dtypes.NUMPY[tensor.dtype]).reshape(tensor.shape)


class CudaRunner:
    """The `Runner` of a GPU."""

    def __init__(self, backend: "CudaBackend", function: Callable[..., Tensor]) -> None:
        self._backend = backend
        self._function = function
        self._folder = NormFolder()
        self._plans: OrderedDict[Hashable, _Plan] = OrderedDict()
        self._lanes: list[_Lane] = []
        self._latest: _Lane | None = None
        self._lock = threading.Lock()

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> _Pending:
        require_same_process()
        device = self._backend.gpu
        key = (settings, KERNEL_CHOICE.get(), *[(array.shape, array.dtype) for array in arrays])
        with self._lock:
            lane = self._free_lane()
            graph = lane.graphs.get(key)
            if graph is None:
                with device.active():
                    graph = lane.build(self._plans.get(key) or self._plan(key, settings, arrays))
                _remember(lane.graphs, key, graph)
            lane.graphs.move_to_end(key)
            output = graph.output[:rows]
            # Noted before the launch, so that after an interrupt the lane still waits before reusing its memory.
            direct = not graph.uploads and graph.download is None
            pending = lane.pending = _Pending(device, lane.stream, output)
            if direct:
                for staged, array in zip(graph.inputs, arrays, strict=True):
                    staged[...] = array
                try:
                    graph.launch(lane.stream.ptr)
                except (RuntimeError, MemoryError) as error:
                    raise device.explain(error) from error
            else:
                self._start_with_copies(graph, arrays, output, lane.stream)
        return pending

    def _start_with_copies(self, graph: _Graph, arrays: tuple[Array, ...], output: Array, stream: Any) -> None:
        device = self._backend.gpu
        with device.active():
            for staged, array in zip(graph.inputs, arrays, strict=True):
                device.stage(staged, np.ascontiguousarray(array))
            for to, staged in zip(graph.uploads, graph.inputs, strict=False):
                device.copy(to, staged.ctypes.data, staged.nbytes, stream)
            graph.launch(stream.ptr)
            if graph.download:
                device.copy(output.ctypes.data, graph.download, output.nbytes, stream)

    def _free_lane(self) -> _Lane:
        """The first idle lane, or a new one, or else the one with the older submission once that has ended."""
        for lane in self._lanes:
            if lane.pending is None or lane.pending.collected:
                break
        else:
            if len(self._lanes) < 2:
                device = self._backend.gpu
                with device.active():
                    self._lanes.append(lane := _Lane(device))
            else:
                lane = self._lanes[self._lanes[0] is self._latest]
                if lane.pending:
                    lane.pending.result()
        self._latest = lane
        return lane

    def _plan(self, key: Hashable, settings: Hashable, arrays: tuple[Array, ...]) -> _Plan:
        backend, target = self._backend, self._backend.target
        inputs = [(array.shape, dtypes.NAMES[array.dtype]) for array in arrays]
        program = record(lambda *tensors: [self._function(settings, *tensors)], backend, inputs)
        if is_constant(output := program.outputs[0]):  # a lane takes outputs from its arena, so copy it there
            copy = scratch(output, output.shape)
            program = Program(program.inputs, (*program.nodes, (Map(output), [copy])), (copy,))
        if target.hopper:
            program = self._folder.fold(program)
        backend.gpu.wait(backend.gpu.current_stream())  # for constants that recording and folding have computed
        plan = _Plan(compile_program(program, target), program.inputs, program.outputs[0], target.dependent_launch)
        _remember(self._plans, key, plan)
        return plan
