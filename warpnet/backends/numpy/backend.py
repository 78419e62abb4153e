"""Host memory, and programs replayed on the native kernels or, where there are none, in NumPy."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from warpnet.backends.native import library
from warpnet.backends.native.lowering import has_kernel
from warpnet.backends.native.replay import NativeReplay, execute, replay_of
from warpnet.backends.numpy import dlpack, memory
from warpnet.backends.numpy.replay import Replay, view
from warpnet.core import dtypes
from warpnet.core.backend import DLPACK_CPU, Reservation, Runner, StepRunner, Traits
from warpnet.core.dtypes import Array
from warpnet.core.ops import Op
from warpnet.core.program import Program, record
from warpnet.core.tensor import Shape, Tensor

_MOST_RECORDINGS = 256  # that a runner keeps


class CpuBackend:
    """A `Backend` whose memory is flat NumPy arrays."""

    name = "cpu"
    traits = Traits(
        pads_to_buckets=False,
        runs_ahead=False,
        shares_host_memory=True,
        prefers_16_bits=False,
        batch_tokens=1024,  # on MiniLM, 9% faster than 512; 2048 gains 2% more for twice the memory
        step_tokens=512,
        shared_step_tokens=48,
        step_sequences=64,
        ridge_rows=8,
        cache_growth_bytes=0,
        headroom_bytes=0,
        widens_weights=bool(library.variants()),
        computes_angles=True,
    )

    @property
    def kernel_set(self) -> str:
        """The name of the kernels that this thread's calls run on."""
        return library.chosen_variant() or "NumPy"

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        return Tensor(array.shape, dtypes.NAMES[array.dtype], self, array.reshape(-1))

    def upload_parts(self, shape: Shape, dtype: str, parts: Iterable[Array]) -> Tensor:
        return self.upload(np.concatenate(list(parts)), lasting=True)

    def download(self, tensor: Tensor) -> Array:
        return view(tensor).copy()

    def execute(self, op: Op) -> list[Tensor]:
        if (variant := library.chosen_variant()) and has_kernel(op, specs := op.check()):
            return [self.upload(execute(op, specs[0], variant))]
        from warpnet.backends.numpy.definitions import compute  # which the native kernels should not wait for

        return [self.upload(result) for result in compute(op, view)]

    def replayer(self, program: Program) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        replays = cache(partial(replay_of, program))

        def replay(inputs: Sequence[Tensor]) -> list[Tensor]:
            outputs = replays(library.chosen_variant())([view(tensor) for tensor in inputs])
            return [self.upload(output) for output in outputs]

        return replay

    def runner(self, function: Callable[..., Tensor]) -> Runner:
        return _Runner(self, function)

    def step_runner(self) -> StepRunner:
        from warpnet.backends.numpy.steps import HostStepRunner  # which an encoder should not wait for

        return HostStepRunner()

    def reserve(self, shape: Shape, dtype: str) -> Reservation:
        return memory.reserve(self, shape, dtype)

    def reservable_bytes(self) -> int:
        return memory.free_bytes() // 2

    def committable_bytes(self) -> int:
        return memory.free_memory()

    def free_bytes(self) -> int:
        return memory.free_bytes()

    def dlpack_device(self) -> tuple[int, int]:
        return DLPACK_CPU, 0

    def to_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        return dlpack.export(view(tensor), options)

    def from_dlpack(self, source: Any) -> Tensor:
        array = dlpack.receive(source)
        return self.upload(dtypes.convert(array, dtypes.resolve(array.dtype)))


class Finished(NamedTuple):
    """A `Pending` that has nothing to wait for."""

    output: Array

    def result(self) -> Array:
        return self.output


class _Runner:
    """Records the function once for each size of batch. NumPy would gain too little from that, so runs it op by op."""

    def __init__(self, backend: CpuBackend, function: Callable[..., Tensor]) -> None:
        self._backend, self._function = backend, function
        self._replays = lru_cache(_MOST_RECORDINGS)(partial(_record, backend, function))

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> Finished:
        if variant := library.chosen_variant():
            inputs = tuple((array.shape, dtypes.NAMES[array.dtype]) for array in arrays)
            (output,) = self._replays(variant, settings, inputs)(arrays)
        else:
            output = view(self._function(settings, *map(self._backend.upload, arrays)))
        return Finished(output[:rows])


def _record(
    backend: CpuBackend,
    function: Callable[..., Tensor],
    variant: str,
    settings: Hashable,
    inputs: Sequence[tuple[Shape, str]],
) -> Replay | NativeReplay:
    return replay_of(record(lambda *tensors: [function(settings, *tensors)], backend, inputs), variant)
