"""Host memory, and programs replayed op by op."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from warpnet.backends.cpu import dlpack
from warpnet.backends.cpu.maths import compute
from warpnet.backends.cpu.memory import HostReservation, free_bytes
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.ops import Op
from warpnet.core.program import Program
from warpnet.core.tensor import Shape, Symbol, Tensor


def _view(tensor: Tensor, memory: Array | None = None) -> Array:
    flat: Array = tensor._memory if memory is None else memory
    return flat[tensor._offset : tensor._offset + tensor.size].reshape(tensor.shape)


class CpuBackend:
    """A `Backend` whose memory is flat NumPy arrays."""

    name = "cpu"
    replays_graphs = False

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        return Tensor(array.shape, dtypes.NAMES[array.dtype], self, array.reshape(-1))

    def download(self, tensor: Tensor) -> Array:
        return _view(tensor).copy()

    def execute(self, op: Op) -> Tensor:
        return self.upload(compute(op, _view))

    def replayer(self, program: Program) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        kept = {output._memory for output in program.outputs if isinstance(output._memory, Symbol)}
        last_reader = {
            tensor._memory: op
            for op, _ in program.steps
            for tensor in op.inputs()
            if isinstance(tensor._memory, Symbol)
        }

        def replay(inputs: Sequence[Tensor]) -> list[Tensor]:
            values: dict[Symbol, Array] = {
                stand_in._memory: _view(tensor).reshape(-1)
                for stand_in, tensor in zip(program.inputs, inputs, strict=True)
            }

            def read(tensor: Tensor) -> Array:
                return _view(tensor, values[tensor._memory] if isinstance(tensor._memory, Symbol) else None)

            for op, result in program.steps:
                values[result._memory] = compute(op, read).reshape(-1)
                for done in [symbol for symbol in values if last_reader.get(symbol) is op and symbol not in kept]:
                    del values[done]
            return [self.upload(read(output).copy()) for output in program.outputs]

        return replay

    def runner(self, function: Callable[..., Tensor], *, ordered: bool = False) -> "_Runner":
        return _Runner(self, function, threading.Lock() if ordered else nullcontext())

    def reserve(self, shape: Shape, dtype: str) -> HostReservation:
        return HostReservation(self, shape, dtype)

    def free_bytes(self) -> int:
        return free_bytes()

    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE, 0

    def to_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        return dlpack.export(_view(tensor), options)

    def from_dlpack(self, source: Any) -> Tensor:
        array = dlpack.receive(source)
        return self.upload(dtypes.convert(array, dtypes.resolve(array.dtype)))


@dataclass(frozen=True)
class _Finished:
    output: Array

    def result(self) -> Array:
        return self.output


@dataclass(frozen=True)
class _Runner:
    backend: CpuBackend
    function: Callable[..., Tensor]
    turn: AbstractContextManager[object]

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> _Finished:
        with self.turn:
            return _Finished(_view(self.function(settings, *map(self.backend.upload, arrays)))[:rows])
