"""The `Backend` of several ranks. Its tensors have the shapes, and it reports the memory, of one rank."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from warpnet.backends.numpy.backend import CpuBackend, Finished
from warpnet.backends.numpy.replay import view
from warpnet.backends.parallel.programs import Shards, program_of
from warpnet.core import dtypes
from warpnet.core.backend import Backend, CompiledStep, PendingStep, StepRunner
from warpnet.core.dtypes import Array
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.ops import Map, Op
from warpnet.core.program import Program, record, with_tensors
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import UnsupportedError

_MOST_RECORDINGS = 64  # that a runner keeps


class LinkedSteps(Protocol):
    """As a `StepRunner`, with a program for each device. The first device's outputs are a step's."""

    @property
    def scratch_bytes(self) -> int: ...

    def compile(self, programs: Sequence[Program], /) -> CompiledStep: ...

    def release(self) -> None: ...


class Link(Protocol):
    """What joins different devices."""

    def quiet(self) -> AbstractContextManager[object]:
        """Hold this around any call that may wait for a device. No step is then half started."""

    def step_runner(self) -> LinkedSteps: ...


class ParallelBackend:
    """A tensor's memory is `Shards`. Ranks that lie on one device share its memory equally."""

    def __init__(self, ranks: Sequence[Backend], link: Link | None = None) -> None:
        self.name, self.count = ",".join(rank.name for rank in ranks), len(ranks)
        self.ranks, self.link, self.first = ranks, link, ranks[0]
        self.devices = {device: [index for index, rank in enumerate(ranks) if rank is device] for device in ranks}
        """The ranks on each device."""
        self.sharing = max(map(len, self.devices.values()))
        self.traits = replace(self.first.traits, reserves_lazily=all(rank.traits.reserves_lazily for rank in ranks))
        self.quiet: Callable[[], AbstractContextManager[object]] = link.quiet if link else nullcontext

    def scatter(self, arrays: Sequence[Array], *, summed: bool = False, lasting: bool = True) -> Tensor:
        uploaded: dict[tuple[Backend, int], Any] = {}
        keys = [(rank, id(array)) for rank, array in zip(self.ranks, arrays, strict=True)]
        with self.quiet():
            for key, array in zip(keys, arrays, strict=True):
                if key not in uploaded:
                    uploaded[key] = key[0].upload(array, lasting=lasting)._memory
        shards = Shards([uploaded[key] for key in keys], summed)
        return Tensor(arrays[0].shape, dtypes.NAMES[arrays[0].dtype], self, shards)

    def host(self) -> Backend:
        return _Host(self)

    def upload(self, array: Array, *, lasting: bool = False) -> Tensor:
        return self.scatter([array] * self.count, lasting=lasting)

    def upload_parts(self, shape: Shape, dtype: str, parts: Iterable[Array]) -> Tensor:
        return self.upload(np.concatenate(list(parts)), lasting=True)

    def download(self, tensor: Tensor) -> Array:
        with self.quiet():
            return self._local(0, tensor).numpy()

    def execute(self, op: Op) -> list[Tensor]:
        """Only for tensors that are the same on every rank. The layers that are split run as programs."""
        with self.quiet():
            results = self.first.execute(with_tensors(op, partial(self._local, 0)))
            return [self.upload(result.numpy()) for result in results]

    def runner(self, function: Callable[..., Tensor]) -> "_Runner":
        return _Runner(self, function)

    def step_runner(self) -> "_StepRunner":
        return _StepRunner(self)

    def reserve(self, shape: Shape, dtype: str) -> "_Reservation":
        return _Reservation(self, shape, dtype)

    def reservable_bytes(self) -> int:
        return min(device.reservable_bytes() // len(ranks) for device, ranks in self.devices.items())

    def committable_bytes(self) -> int:
        return min(device.committable_bytes() // len(ranks) for device, ranks in self.devices.items())

    def free_bytes(self) -> int:
        return min(device.free_bytes() // len(ranks) for device, ranks in self.devices.items())

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(f"a tensor on {self.name} is part of a model, which alone can use it")

    replayer = dlpack_device = to_dlpack = from_dlpack = _refuse

    def _local(self, rank: int, tensor: Tensor) -> Tensor:
        return Tensor(tensor.shape, tensor.dtype, self.ranks[rank], tensor._memory.memories[rank], tensor._offset)


class _Host(CpuBackend):
    def __init__(self, ranks: ParallelBackend) -> None:
        self.traits = ranks.traits

    def download(self, tensor: Tensor) -> Array:
        return view(tensor)  # which is only read


class _Reservation:
    def __init__(self, backend: ParallelBackend, shape: Shape, dtype: str) -> None:
        self._quiet = backend.quiet
        with self._quiet():
            self._own = [rank.reserve(shape, dtype) for rank in backend.ranks]
        self.tensor = Tensor(shape, dtype, backend, Shards([own.tensor._memory for own in self._own]))

    def commit(self, nbytes: int) -> None:
        with self._quiet():
            for own in self._own:
                own.commit(nbytes)

    def release(self) -> None:
        with self._quiet():
            for own in self._own:
                own.release()


class _Compiled(NamedTuple):
    start: Callable[[Array], PendingStep]
    scratch_bytes: int


class _StepRunner:
    def __init__(self, backend: ParallelBackend) -> None:
        self._backend = backend
        self._steps: LinkedSteps | StepRunner = (backend.link or backend.first).step_runner()

    @property
    def scratch_bytes(self) -> int:
        return self._share(self._steps.scratch_bytes)

    def compile(self, program: Program) -> CompiledStep:
        backend, linked = self._backend, self._backend.link is not None
        programs: Any = [program_of(program, *pair, linked=linked) for pair in backend.devices.items()]
        compiled = self._steps.compile(programs if linked else programs[0])
        return _Compiled(compiled.start, self._share(compiled.scratch_bytes))

    def release(self) -> None:
        self._steps.release()

    def _share(self, nbytes: int) -> int:
        return -(-nbytes // self._backend.sharing)


class _Runner:
    """Runs each batch as a step, one at a time."""

    def __init__(self, backend: ParallelBackend, function: Callable[..., Tensor]) -> None:
        steps = lru_cache(1)(backend.step_runner)  # a model that only generates never needs it
        self._compiled = lru_cache(_MOST_RECORDINGS)(partial(_compile, backend, steps, function))
        self._lock = threading.Lock()

    def submit(self, settings: Hashable, *arrays: Array, rows: int | None = None) -> Finished:
        (array,) = arrays
        with self._lock:
            step = self._compiled(KERNEL_CHOICE.get(), settings, array.shape, dtypes.NAMES[array.dtype])
            return Finished(step.start(array).results()[0][:rows].copy())


def _compile(
    backend: ParallelBackend,
    steps: Callable[[], StepRunner],
    function: Callable[..., Tensor],
    kernels: Hashable,
    settings: Hashable,
    shape: Shape,
    dtype: str,
) -> CompiledStep:
    """`kernels` only tells recordings apart. The output is copied, since a step's must not be a view."""
    return steps().compile(record(lambda x: [Map(function(settings, x)).run()], backend, [(shape, dtype)]))
