"""Turns each kind of noted call into a program and its inputs, which can be run again without changing anything."""

from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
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
from warpnet.core.ops.delta import GatedDelta
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.program import Node, Program, record
from warpnet.core.recurrence import Slots
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in
from warpnet.engine.cache import CacheTensors
from warpnet.engine.program import StepProgram
from warpnet.engine.step import Entry, pack, shape_of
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
        return next((view(tensor, values.reshape(-1)) for own, values in pairs if own._memory is tensor._memory), None)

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


def graph(program: Program, arrays: Sequence[Array], kind: str) -> Workload:
    """A recording of `warpnet.graph`, or of an audio encoder."""
    return Workload(kind, program.inputs[0]._backend, program, arrays)


def batch(backend: Backend, function: Callable[..., Tensor], settings: Hashable, inputs: Array, count: int) -> Workload:
    """A forward pass over `count` texts or images."""
    program = _recorded(backend, partial(function, settings), inputs)
    attention = next((op for op, _ in program.nodes if isinstance(op, Attention | GatedDelta)), None)
    if attention is None:  # a network of convolutions, whose tensors have a row for each image
        return Workload("forward pass", backend, program, [inputs], Live([1] * count, [1] * count))
    rows = spans(attention.sequences, attention.reads()[0].shape[0], partial(view, flat=inputs.reshape(-1)))
    lengths = [span.stop - span.start for span in rows[:count]]
    return Workload("forward pass", backend, program, [inputs], Live(lengths, lengths))


def step(program: StepProgram, entries: Sequence[Entry], drafts: int) -> Workload:
    """A decoder's step, on a cache of its own that has only the step's pages, in the same order, full of noise."""
    backend, layout = program.cache.tokens._backend, program.layout
    used = [sorted({page for entry in entries for page in entry.pages[group]}) for group in range(len(layout.windows))]
    counts = [*map(len, used), len(entries)]  # and each sequence has a slot, if the model has any
    needed = sum(count * layout.page_bytes(group) for group, count in enumerate(counts))
    if needed > (free := backend.free_bytes()):
        raise OutOfMemoryError(
            f"profile: timing a step takes a spare cache of {needed:,} bytes, and {backend.name} has {free:,} free; "
            "profile fewer or shorter sequences"
        )
    shapes = (len(used[0]), PAGE_TOKENS), program.cache.rejected.shape
    tokens, rejected = (backend.upload(np.zeros(shape, np.int32), lasting=True) for shape in shapes)
    pools = [noise(backend, (counts[pool.group], *pool.page_shape), pool.dtype) for pool in layout.pools]
    numbers = [{page: index for index, page in enumerate(pages)} for pages in used]
    moved = [
        entry._replace(
            pages=[array("i", map(own.__getitem__, pages)) for own, pages in zip(numbers, entry.pages, strict=True)],
            sampling=replace(entry.sampling, masked=False),
            slots=entry.slots and Slots(index, index),
        )
        for index, entry in enumerate(entries)
    ]
    shape = shape_of(moved, drafts)
    shape = shape.bucket() if backend.traits.pads_to_buckets else shape
    recorded, _ = replace(program, cache=CacheTensors(tokens, rejected, pools)).record(shape)
    lengths = [len(entry.ids) or 1 + drafts for entry in entries]
    live = Live(lengths, [entry.length + drafts for entry in entries], sum(len(entry.targets) for entry in entries))
    return Workload("prefill step" if shape.tokens else "decode step", backend, recorded, [pack(moved, shape)], live)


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


def _recorded(backend: Backend, function: Callable[[Tensor], Tensor], inputs: Array) -> Program:
    return record(lambda tensor: [function(tensor)], backend, [(inputs.shape, dtypes.NAMES[inputs.dtype])])
