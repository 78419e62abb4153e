"""Host memory, and programs replayed op by op."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from warpnet.backends.numpy import dlpack
from warpnet.backends.numpy.definitions import compute
from warpnet.backends.numpy.memory import HostReservation, free_bytes
from warpnet.backends.numpy.replay import Replay, view
from warpnet.core import dtypes
from warpnet.core.backend import DLPACK_CPU, Runner
from warpnet.core.dtypes import Array
from warpnet.core.ops import Op
from warpnet.core.program import Program, record
from warpnet.core.tensor import Shape, Tensor

_KEPT_RECORDINGS = 16


class CpuBackend:
    """A `Backend` whose memory is flat NumPy arrays."""

    name = "cpu"
    replays_graphs = False

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        return Tensor(array.shape, dtypes.NAMES[array.dtype], self, array.reshape(-1))

    def download(self, tensor: Tensor) -> Array:
        return view(tensor).copy()

    def execute(self, op: Op) -> list[Tensor]:
        return [self.upload(result) for result in compute(op, view)]

    def replayer(self, program: Program) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        replay = Replay(program)
        return lambda inputs: [self.upload(output) for output in replay([view(tensor) for tensor in inputs])]

    def runner(self, function: Callable[..., Tensor], *, ordered: bool = False) -> Runner:
        return (_OrderedRunner if ordered else _Runner)(self, function)

    def reserve(self, shape: Shape, dtype: str) -> HostReservation:
        return HostReservation(self, shape, dtype)

    def free_bytes(self) -> int:
        return free_bytes()

    def dlpack_device(self) -> tuple[int, int]:
        return DLPACK_CPU, 0

    def to_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        return dlpack.export(view(tensor), options)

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

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> _Finished:
        return _Finished(view(self.function(settings, *map(self.backend.upload, arrays)))[:rows])


class _OrderedRunner:
    """Replays recordings, since a decoder's steps repeat a few shapes and are short enough for checks to show."""

    def __init__(self, backend: CpuBackend, function: Callable[..., Tensor]) -> None:
        @lru_cache(_KEPT_RECORDINGS)
        def recorded(settings: Hashable, *inputs: tuple[Shape, str]) -> Replay:
            return Replay(record(lambda *tensors: [function(settings, *tensors)], backend, inputs))

        self._recorded, self._turn = recorded, threading.Lock()

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> _Finished:
        with self._turn:
            replay = self._recorded(settings, *((array.shape, dtypes.NAMES[array.dtype]) for array in arrays))
            return _Finished(replay(arrays)[0][:rows])
