"""Turns each kind of noted call into a program and its inputs, which can be run again without changing anything."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.launch import address
from warpnet.backends.numpy.replay import view
from warpnet.backends.numpy.rows import spans
from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.core.ops import Attention, Op
from warpnet.core.ops.cost import Cost, Live, Meter
from warpnet.core.paging import Cache
from warpnet.core.program import Node, Program, record
from warpnet.core.step import Entry, pack_step
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in
from warpnet.errors import OutOfMemoryError

EAGER = "eager ops"


class Workload(NamedTuple):
    """A program with the arrays of its inputs."""

    kind: str
    backend: Backend
    program: Program
    arrays: Sequence[Array] = ()
    live: Live | None = None

    def read(self, tensor: Tensor) -> Array | None:
        """The values of an input or a constant; None for the result of an op."""
        if not isinstance(tensor._memory, Symbol):
            return tensor.numpy()
        pairs = zip(self.program.inputs, self.arrays, strict=True)
        return next((view(tensor, array.reshape(-1)) for own, array in pairs if own._memory is tensor._memory), None)

    def costs(self, nodes: Sequence[Node]) -> Iterator[Cost]:
        """The cost of each op. Tensors have a row for each token until an op such as `Pool` says otherwise."""
        rows = sum(self.live.lengths) if self.live else None
        for op, results in nodes:
            meter = Meter(results, rows, self.live, self.read)
            yield op.cost(meter)
            rows = op.live_rows(meter)


def eager(backend: Backend, op: Op) -> Workload:
    """One op, on the tensors that it was given."""
    results = tuple(stand_in(shape, dtype, backend) for shape, dtype in op.check())
    return Workload(EAGER, backend, Program((), ((op, results),), results))


def graph(program: Program, arrays: Sequence[Array]) -> Workload:
    """A recording of `warpnet.graph`."""
    return Workload("graph", program.inputs[0]._backend, program, arrays)


def batch(backend: Backend, function: Callable[..., Tensor], settings: Hashable, array: Array, count: int) -> Workload:
    """A forward pass over `count` texts or images."""
    program = _recorded(backend, partial(function, settings), array)
    attention = next(op for op, _ in program.nodes if isinstance(op, Attention))
    rows = spans(attention.sequences, attention.qkv[0].shape[0], partial(view, flat=array.reshape(-1)))
    lengths = [span.stop - span.start for span in rows[:count]]
    return Workload("forward pass", backend, program, [array], Live(lengths, lengths))


def step(function: Callable[..., Tensor], cache: Cache, entries: Sequence[Entry]) -> Workload:
    """A decoder's step, on a cache of its own that has only the step's pages, in the same order, full of noise."""
    stored, backend = cache.keys_values, cache.keys_values._backend
    numbers = {page: index for index, page in enumerate(sorted({page for entry in entries for page in entry.pages}))}
    if (needed := len(numbers) * stored.nbytes // stored.shape[0]) > (free := backend.free_bytes()):
        raise OutOfMemoryError(
            f"profile: timing a step takes a spare cache of {needed:,} bytes, and {backend.name} has {free:,} free; "
            "profile fewer or shorter sequences"
        )
    shapes = (len(numbers), *cache.tokens.shape[1:]), cache.latest.shape
    tokens, latest = (backend.upload(np.zeros(shape, np.int32), lasting=True) for shape in shapes)
    spare = Cache(noise(backend, (len(numbers), *stored.shape[1:]), stored.dtype), tokens, latest)
    moved = [entry._replace(pages=[numbers[page] for page in entry.pages]) for entry in entries]
    capacity, packed = pack_step(moved, padded=backend.replays_graphs)
    live = Live([len(entry.ids) for entry in entries], [entry.length for entry in entries])
    program = _recorded(backend, partial(function, spare, capacity), packed)
    return Workload("decode step" if capacity.decoding else "prefill step", backend, program, [packed], live)


def noise(backend: Backend, shape: Shape, dtype: str) -> Tensor:
    """Random numbers near 1 in size. Zeros would flatter a card, which clocks higher when few bits change."""
    values = np.random.default_rng(0).standard_normal(65521, np.float32).astype(dtypes.NUMPY[dtype])
    if not isinstance(backend, CudaBackend):
        return backend.upload(np.resize(values, shape))
    with backend.gpu.active():  # doubling on the card spares the host a gigabyte
        tensor, device, stream = backend.empty(shape, dtype, lasting=True), backend.gpu, backend.gpu.current_stream()
        start, done = address(tensor), min(values.nbytes, tensor.nbytes)
        device.copy(start, values.ctypes.data, done, stream)
        while done < tensor.nbytes:
            device.copy(start + done, start, min(done, tensor.nbytes - done), stream)
            done *= 2
        device.wait(stream)
    return tensor


def _recorded(backend: Backend, function: Callable[[Tensor], Tensor], array: Array) -> Program:
    return record(lambda tensor: [function(tensor)], backend, [(array.shape, dtypes.NAMES[array.dtype])])
