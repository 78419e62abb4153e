"""A stand-in for the CUDA backend's `Device` over host memory, as unforgiving as CUDA is allowed to be.

Fresh memory holds NaN bits, an access outside a live allocation fails, and a stream does nothing until it is waited
for. A missing wait, a stale address or a read of something never written therefore spoils a result every time.
"""

import ctypes
import itertools
import re
import threading
import weakref
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec

import numpy as np

from tests.cuda.forcing import H100
from tests.emulated import kernels, limits
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.interface.structs import Struct, layout_of
from warpnet.backends.cuda.runtime.buffer import Buffer
from warpnet.errors import OutOfMemoryError

SPAN = 1 << 48  # each device allocation has this many addresses to itself, all above the host's
FRESH_BYTE = 0xFF  # makes a NaN in every float dtype
_check_names = probe.extension().check if find_spec("warpnet._kernels") else lambda launches: None
_STRUCTS = {kind.__name__: kind for kind in Struct.__subclasses__()}


def decoded(launches):
    """Each bound launch as its kernel and a flat dict of its params, read back from their bytes."""
    _check_names(launches)
    found = []
    for kernel, params_name, data, serial in launches:
        layout, params = layout_of(_STRUCTS[params_name]), {"serial": serial}
        values = iter(layout.format.unpack(data))
        for leaf in layout.leaves:
            name = re.sub(r"\b(layout|down|across|ahead)\.", r"\1_", leaf.name).rpartition(".")[2]
            assert name not in params
            params[name] = tuple(itertools.islice(values, leaf.length)) if leaf.length else next(values)
        found.append((kernel, params))
    return found


class Stream:
    _lock = threading.RLock()

    def __init__(self):
        self.ptr = id(self)
        self.work = deque()

    def synchronize(self, event=None):
        with self._lock:
            while self.work and not (event and event.is_set()):
                self.work.popleft()()

    def record(self):
        event = threading.Event()
        self.work.append(event.set)
        return self, event

    def wait_event(self, recorded):
        self.work.append(partial(Stream.synchronize, *recorded))


class Event:
    """Marks the point at which it was last recorded."""

    def __init__(self):
        self.ptr = id(self)
        self.recorded = None

    def synchronize(self):
        if self.recorded:
            Stream.synchronize(*self.recorded)


class _Owner:
    """An allocation is freed when this is collected."""


class EmulatedDevice:
    """`capacity` limits the device's bytes. `graphs` has the launches of each graph that was built.

    With a `card`, every launch must keep to its limits.
    """

    index = 0

    def __init__(self, card=None):
        self.card, self.capacity = card, 1 << 32
        self.graphs, self.ranges = [], []
        self.streams, self._events = {}, {}
        self.current = self.new_stream()
        self._serials = itertools.count(1)
        self._blocks, self._pinned, self._sizes = {}, {}, {}
        self._pool = []
        self._thread = threading.local()

    @property
    def used(self):
        """The device's bytes that have an owner."""
        return sum(self._sizes.copy().values())

    @contextmanager
    def active(self):
        probe.require_same_process()
        before, self._thread.active = getattr(self._thread, "active", False), True
        try:
            yield
        except MemoryError as error:
            raise self.explain(error) from error
        finally:
            self._thread.active = before

    def _require_active(self):
        assert getattr(self._thread, "active", False), "another GPU may be current"

    def cluster_room(self):
        return H100.cluster_room

    def explain(self, error):
        return OutOfMemoryError(f"cuda:0 is out of memory ({error})")

    def allocate(self, nbytes, *, lasting=False):
        self._require_active()
        if self.used + nbytes > self.capacity:
            raise MemoryError(f"{nbytes} bytes")
        with suppress(IndexError):
            while True:
                stream, freed = self._pool.pop()
                stream.work.append(partial(self._blocks.pop, freed))
        address, owner = next(self._serials) * SPAN, _Owner()
        self._blocks[address], self._sizes[address] = np.full(nbytes, FRESH_BYTE, np.uint8), nbytes
        weakref.finalize(owner, self._free, self._blocks, address, None if lasting else self.current)
        return Buffer(address, owner)

    def allocate_pinned(self, nbytes):
        self._require_active()
        room = np.full(nbytes + 256, FRESH_BYTE, np.uint8)
        block = room[-room.ctypes.data % 256 :][:nbytes]
        self._pinned[block.ctypes.data] = block
        owner = (ctypes.c_uint8 * nbytes).from_buffer(block)
        weakref.finalize(owner, self._free, self._pinned, block.ctypes.data, None)
        return np.frombuffer(owner, np.uint8)

    def reserve(self, nbytes):
        self._require_active()
        owner = _Owner()
        owner.address, owner.room = next(self._serials) * SPAN, np.empty(nbytes, np.uint8)
        self._blocks[owner.address] = owner.room[:0]
        weakref.finalize(owner, self._free, self._blocks, owner.address, None)
        return owner

    def commit(self, reserved, nbytes):
        self._require_active()
        before = len(self._blocks[reserved.address])
        if self.used + nbytes - before > self.capacity:
            raise MemoryError(f"{nbytes} bytes")
        reserved.room[before:nbytes] = FRESH_BYTE
        self._blocks[reserved.address], self._sizes[reserved.address] = reserved.room[:nbytes], nbytes

    def release(self, reserved):
        self._require_active()
        for stream in list(self.streams.values()):
            stream.synchronize()
        self._blocks[reserved.address], self._sizes[reserved.address] = reserved.room[:0], 0

    def total_bytes(self):
        return max(self.capacity, 1 << 30)

    def free_bytes(self):
        self._require_active()
        return self.capacity - self.used

    def _free(self, blocks, address, stream):
        """The driver waits for every stream. A pool hands the memory to the next allocation on `stream`."""
        self._sizes.pop(address, None)
        if stream:
            self._pool.append((stream, address))
            return
        for other in list(self.streams.values()):
            self.current.wait_event(other.record())
        self.current.work.append(partial(blocks.pop, address))

    def find(self, address, nbytes):
        """The bytes at `address`, or None if it is neither the device's nor pinned."""
        if address >= SPAN:
            start = address - address % SPAN
            assert start in self._blocks, "the memory has been freed"
            block = self._blocks[start]
        else:
            pinned = self._pinned.copy().items()
            start, block = next(((at, block) for at, block in pinned if 0 <= address - at <= len(block)), (0, None))
            if block is None:
                return None
        assert address - start + nbytes <= len(block), "the access passes the end of its allocation"
        return block[address - start :][:nbytes]

    def current_stream(self):
        self._require_active()
        return self.current

    def new_stream(self):
        stream = Stream()
        self.streams[stream.ptr] = stream
        return stream

    def new_event(self):
        event = Event()
        self._events[event.ptr] = event
        return event

    def wait(self, stream):
        stream.synchronize()

    def copy(self, to, source, nbytes, stream):
        self._require_active()
        if not nbytes:
            return
        data = ctypes.string_at(source, nbytes) if self.find(source, nbytes) is None else None
        if self.find(to, nbytes) is None:
            stream.synchronize()
            ctypes.memmove(to, self.find(source, nbytes).ctypes.data, nbytes)
        else:
            stream.work.append(partial(self._copy, to, source, nbytes, data))

    def _copy(self, to, source, nbytes, data):
        self.find(to, nbytes)[:] = self.find(source, nbytes) if data is None else np.frombuffer(data, np.uint8)

    def stage(self, pinned, array):
        assert array.flags.c_contiguous and array.nbytes <= pinned.nbytes
        ctypes.memmove(pinned.ctypes.data, array.ctypes.data, array.nbytes)

    def launch(self, launches, stream):
        stream.work.append(partial(self.run, self._accept(launches), False))

    def graph(self, launches, dependent):
        launches = self._accept(launches)
        self.graphs.append(launches)
        return partial(self.start_graph, partial(self.run, launches, dependent))

    def _accept(self, launches):
        if self.card and limits.BUILT:
            limits.check(launches, self.card)
        return decoded(launches)

    def run(self, launches, dependent):
        kernels.run(self.find, launches, dependent=dependent)

    @contextmanager
    def nvtx_range(self, name):
        self.ranges.append(name)
        yield

    def start_graph(self, work, handle, event=0):
        self.streams[handle].work.append(work)
        if event:
            self._events[event].recorded = self.streams[handle].record()
