"""Runs a model from host arrays to a host array, as one CUDA graph for each shape.

There are two lanes, each a stream with its own arena, pinned memory and graphs. One lane's upload and download thus
run under the other's kernels, and no event is needed between them. The second lane is set up only once submissions
overlap.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpnet.backends.cuda.arena import aligned
from warpnet.backends.cuda.compiled import Compiled, compile_program
from warpnet.backends.cuda.fold import NormFolder
from warpnet.backends.cuda.launch import Buffer, address, is_constant
from warpnet.backends.cuda.probe import require_same_process
from warpnet.backends.cuda.settings import allowed
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.ops import Map
from warpnet.core.program import Program, record
from warpnet.core.tensor import Symbol, Tensor
from warpnet.errors import OutOfMemoryError

if TYPE_CHECKING:
    from warpnet.backends.cuda.backend import CudaBackend
    from warpnet.backends.cuda.device import Device

_MAX_GRAPHS = 256
_COPIERS, _COPIER_BYTES = 6, 1 << 20
# Up to this many bytes, the graph's own kernels read the input from pinned memory and write the output to it.
# That saves two calls and two hand-overs to the copy engine, which dominate a small batch's transfers.
_DIRECT_BYTES = 256 * 1024


class _Plan(NamedTuple):
    compiled: Compiled
    inputs: tuple[Tensor, ...]
    output: Tensor
    dependent: bool


class _Graph(NamedTuple):
    launch: Callable[[int], None]
    inputs: list[Array]  # views of pinned memory, as is the output
    output: Array
    upload: tuple[int, int, int] | None  # to, from and bytes, unless the graph does it
    download: int | None  # from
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


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPIERS - 1, "warpnet-copy")


def _stage(staged: Array, array: Array) -> None:
    """Copy into pinned memory. One core takes a millisecond over a batch of images, so several share that."""
    if array.nbytes < 2 * _COPIER_BYTES:
        staged[...] = array
        return
    count = min(_COPIERS, array.nbytes // _COPIER_BYTES)
    own, *others = zip(np.array_split(staged.reshape(-1), count), np.array_split(array.reshape(-1), count), strict=True)
    copies = [_copiers().submit(np.copyto, *pair) for pair in others]
    try:
        np.copyto(*own)
    finally:
        wait(copies)


def _remember(recent: "OrderedDict[Hashable, Any]", key: Hashable, value: Any) -> None:
    recent[key] = value
    if len(recent) > _MAX_GRAPHS:
        recent.popitem(last=False)


class _Lane:
    """A graph keeps the memory that it was built on. Memory grows by doubling, so the old blocks add under half."""

    def __init__(self, device: "Device") -> None:
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self.pending: _Pending | None = None
        self.stream = device.new_stream()
        self._device = device
        self._arena, self._arena_bytes = Buffer(0, None), 0
        self._pinned = device.allocate_pinned(_DIRECT_BYTES)

    def build(self, plan: _Plan) -> _Graph:
        device, (launches, arena), output = self._device, plan.compiled, plan.output
        in_bytes = sum(aligned(tensor.nbytes) for tensor in plan.inputs)
        if arena.nbytes > self._arena_bytes:
            try:
                self._replace_arena(max(arena.nbytes, 2 * self._arena_bytes))
            except OutOfMemoryError:  # it may still fit without room to spare, and without the older graphs
                self.graphs.clear()
                self._arena, self._arena_bytes = Buffer(0, None), 0
                self._replace_arena(arena.nbytes)
        if (needed := in_bytes + output._memory.nbytes) > self._pinned.nbytes:
            self._pinned = device.allocate_pinned(max(needed, 2 * self._pinned.nbytes))
        pinned, placed = self._pinned.ctypes.data, arena.at(self._arena.address)

        # Kernels read a table of sequences before they wait, so the kernel just before them must not write it.
        direct_in = 0 < in_bytes <= _DIRECT_BYTES and bool(launches) and launches[0].params.get("table") is None
        # Only plain stores may go to the host: those of pooling, of a norm and of the float32 kernels.
        direct_out = output.dtype == "float32" and output._memory.nbytes <= _DIRECT_BYTES and bool(launches)
        direct_out = direct_out and launches[-1].params["out"]._memory is output._memory
        if direct_out:
            placed[output._memory] = pinned + in_bytes
        bound = [launch.bind(placed) for launch in launches]
        if direct_in:
            bound.insert(0, ("copy", {"a": pinned, "out": self._arena.address, "count": in_bytes // 16}))
        return _Graph(
            device.graph(bound, plan.dependent),
            [self._view(tensor, arena.offsets[tensor._memory]) for tensor in plan.inputs],
            self._view(output, address(output, {output._memory: in_bytes})),
            None if direct_in else (self._arena.address, pinned, in_bytes),
            None if direct_out else address(output, placed),
            (self._arena, plan),
        )

    def _replace_arena(self, nbytes: int) -> None:
        with self._device.active():
            self._arena, self._arena_bytes = self._device.allocate(nbytes, lasting=True), nbytes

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
        key = (settings, allowed.get(), *[(array.shape, array.dtype) for array in arrays])
        with self._lock:
            lane = self._free_lane()
            graph = lane.graphs.get(key)
            if graph is None:
                with device.active():
                    graph = lane.build(self._plans.get(key) or self._plan(key, settings, arrays))
                _remember(lane.graphs, key, graph)
            lane.graphs.move_to_end(key)
            for staged, array in zip(graph.inputs, arrays, strict=True):
                _stage(staged, array)
            output = graph.output[:rows]
            # Noted before the launch, so that after an interrupt the lane still waits before reusing its memory.
            pending = lane.pending = _Pending(device, lane.stream, output)
            self._start(graph, output, lane.stream)
        return pending

    def _start(self, graph: _Graph, output: Array, stream: Any) -> None:
        device = self._backend.gpu
        if graph.upload is None and graph.download is None:
            try:
                return graph.launch(stream.ptr)
            except (RuntimeError, MemoryError) as error:
                raise device.explain(error) from error
        with device.active():
            if graph.upload:
                device.copy(*graph.upload, stream)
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
                with self._backend.gpu.active():
                    self._lanes.append(lane := _Lane(self._backend.gpu))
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
            copy = Tensor(output.shape, output.dtype, backend, Symbol(output.nbytes, []))
            program = Program(program.inputs, (*program.steps, (Map(output), copy)), (copy,))
        if target.hopper:
            program = self._folder.fold(program)
        backend.gpu.wait(backend.gpu.current_stream())  # for constants that recording and folding have computed
        plan = _Plan(compile_program(program, target), program.inputs, program.outputs[0], target.dependent_launch)
        _remember(self._plans, key, plan)
        return plan
