"""A GPU's `Timer`. A one-thread kernel reads the device's own clock between the ops of a whole pass, in one graph.

Each op thus finds L2 as it really does, and the host is in no figure. Ops are timed without dependent launch, under
which no kernel has a time of its own; the whole graph is timed as the model runs it.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.compiler import arena_of, lower
from warpnet.backends.cuda.interface.elementwise import CopyParams
from warpnet.backends.cuda.launch import Bound, Launch, address, is_constant
from warpnet.backends.cuda.ops.linear.fold import NormFolder
from warpnet.core.dtypes import Array
from warpnet.core.program import Program
from warpnet.profiler.timing import Timing, sample
from warpnet.profiler.workloads import Workload

_SPARE_STAMPS = 16  # with nothing between them, which gives the time that a stamp itself takes


class CudaTimer:
    """Works on the current stream, in memory of its own."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend

    def describe(self) -> str:
        return str(probe.gpus()[self._backend.gpu.index]["name"])

    def arithmetic(self, dtype: str) -> str:
        return dtype

    def square_product(self, dtype: str) -> tuple[int, int, int]:
        """M is a multiple of the SMs, so that the last wave of tiles is full."""
        sms = self._backend.target.multiprocessors
        return (32 * sms, 2048, 2048) if dtype == "float32" else (64 * sms, 4096, 4096)

    def streamed_bytes(self) -> int:
        return 1 << 30

    def time(self, workload: Workload) -> Timing:
        backend, program, target = self._backend, workload.program, self._backend.target
        if workload.live and target.hopper:  # as a model's runner does
            program = NormFolder().fold(program)
        in_graph = bool(program.inputs)
        serial = lower(program.nodes, program.inputs, target._replace(dependent_launch=False), in_graph=in_graph)
        joined = [list(chain.from_iterable(lower(program.nodes, program.inputs, target, in_graph=in_graph)))]
        with backend.gpu.active(), backend.gpu.nvtx_range(f"warpnet {workload.kind}"):
            by_op = _Stamped(backend, program, workload.arrays, serial, dependent=False)
            whole = _Stamped(backend, program, workload.arrays, joined, dependent=in_graph and target.dependent_launch)
            by_op.run_in_ranges([f"{cost.name} [{cost.shape}]" for cost in workload.costs(program.nodes)])
            with backend.gpu.nvtx_range("timed graphs"):
                each, total = sample(by_op.seconds, lambda: float(whole.seconds()[0]))
        return Timing(program.nodes, [tuple(launch.kernel for launch in group) for group in serial], each, total)


class _Stamped:
    """Groups of launches as one graph, with a stamp before and after each. Use it while the device is active."""

    def __init__(
        self,
        backend: CudaBackend,
        program: Program,
        arrays: Sequence[Array],
        groups: list[list[Launch]],
        *,
        dependent: bool,
    ) -> None:
        self._device = device = backend.gpu
        self._stream = stream = device.current_stream()
        launches = list(chain.from_iterable(groups))
        arena = arena_of(program, launches)
        self._stamps = np.empty(len(groups) + 1 + _SPARE_STAMPS, np.int64)
        self._memory = device.allocate(arena.nbytes + self._stamps.nbytes, lasting=True)  # freeing that waits
        self._first_stamp, placed = self._memory.address + arena.nbytes, arena.at(self._memory.address)
        for tensor, array in zip(program.inputs, arrays, strict=True):
            device.copy(address(tensor, placed), array.ctypes.data, array.nbytes, stream)
        for memory in {tensor._memory for launch in launches for tensor in launch.tensors() if is_constant(tensor)}:
            memory.use_on(stream)

        self._groups = [[launch.bind(placed) for launch in group] for group in groups]
        bound: list[Bound] = []
        for index in range(len(self._stamps)):
            bound.append(Launch("stamp", CopyParams(out=self._first_stamp + 8 * index)).bind())
            bound += self._groups[index] if index < len(groups) else []
        self._launch = device.graph(bound, dependent)

    def run_in_ranges(self, names: Sequence[str]) -> None:
        """Launch each group plainly inside an NVTX range, since Nsight cannot tie a graph's nodes to one."""
        for name, group in zip(names, self._groups, strict=True):
            with self._device.nvtx_range(name):
                self._device.launch(group, self._stream)
        self._device.wait(self._stream)

    def seconds(self) -> Array:
        """Of each group, in the second of two runs: the first wakes the card, and lets the host get ahead of it."""
        device, stamps, count = self._device, self._stamps, len(self._groups)
        self._launch(self._stream.ptr)
        self._launch(self._stream.ptr)
        device.copy(stamps.ctypes.data, self._first_stamp, stamps.nbytes, self._stream)
        device.wait(self._stream)
        gaps = np.diff(stamps) * 1e-9
        own = gaps[count:].mean()
        # No kernel is quicker than a stamp, though a coarse clock can make one seem so.
        seconds: Array = np.maximum(gaps[:count] - own, [own * bool(group) for group in self._groups])
        return seconds
