"""Stand-ins for several GPUs and for NCCL. A sum holds up its stream until every GPU has reached it."""

import threading
from collections import deque
from functools import partial

import numpy as np

from tests.emulated.device import EmulatedDevice, Event, Stream
from warpnet.errors import DeviceError


class LinkedDevice(EmulatedDevice):
    """Once it has a `fault` it runs nothing more, and says so. While it is `stalled` it runs nothing, and is silent."""

    def __init__(self, index):
        super().__init__()
        self.index, self.fault, self.stalled, self.captures = index, None, False, set()

    def begin_capture(self, stream):
        self._require_active()
        assert not stream.work and stream not in self.captures
        self.captures.add(stream)

    def end_capture(self, stream):
        self._require_active()
        self.captures.remove(stream)
        work, stream.work = list(stream.work), deque()
        self.graphs.append(work)

        def launch(handle, event):
            self.streams[handle].work.extend(work)
            self._events[event].recorded = self.streams[handle].record()

        return launch

    def launch(self, launches, stream):
        self._require_active()
        super().launch(launches, stream)

    def _free(self, blocks, address, stream):
        """As the driver's wait for every stream, which leaves out those that are being captured."""
        self._sizes.pop(address, None)
        if stream:
            self._pool.append((stream, address))

    def has_ended(self, work):
        self._require_active()
        if self.fault:
            raise DeviceError(f"cuda:{self.index} failed: {self.fault}")
        stream, event = work.recorded or (Stream(), None) if isinstance(work, Event) else (work, None)
        with Stream._lock:
            while stream.work and not (event and event.is_set()):
                if not self.step(stream):
                    return False
        return True

    def step(self, stream):
        """Run a stream's next piece of work, if it can."""
        if self.fault or self.stalled or not stream.work or stream.work[0]() is False:
            return False
        stream.work.popleft()
        return True

    def wait(self, stream):
        with self.active():
            assert self.has_ended(stream), "this would wait for ever"


class Nccl:
    """The library's functions, for one set of communicators at a time."""

    def __init__(self, devices):
        self._all, self.aborted, self.sums, self._group = devices, threading.Semaphore(0), 0, None

    def ncclCommInitAll(self, handles, count, indices):
        self._devices, self._gave_up = [self._all[index] for index in indices], False
        self._sent, self._done, self._streams = [{} for _ in range(count)], [0] * count, {}
        handles[:] = range(1, count + 1)
        return 0

    def ncclGroupStart(self):
        self._group = []
        return 0

    def ncclAllReduce(self, source, out, count, dtype, operation, handle, stream):
        assert (dtype, operation) == (7, 0)
        rank = handle - 1
        self._group.append((rank, count))
        queue = self._devices[rank].streams[stream]
        if queue not in self._devices[rank].captures:
            self._streams[rank] = queue
        queue.work.extend([partial(self._send, rank, source, count), partial(self._receive, rank, out, count)])
        return 0

    def ncclGroupEnd(self):
        assert self._group == [(rank, self._group[0][1]) for rank in range(len(self._devices))]
        return 0

    def ncclCommAbort(self, handle):
        self._gave_up = True
        self.aborted.release()

    def ncclGetErrorString(self, status):
        return b"unhandled system error"

    def _send(self, rank, source, count):
        self._sent[rank][self._done[rank]] = self._devices[rank].find(source, 4 * count).view(np.float32).copy()

    def _receive(self, rank, out, count):
        if self._gave_up:
            return True
        turn = self._done[rank]
        for other, device in enumerate(self._devices):
            while turn not in self._sent[other]:
                if not device.step(self._streams[other]):
                    return False
        with np.errstate(all="ignore"):  # rows of padding hold arbitrary bits
            self._devices[rank].find(out, 4 * count).view(np.float32)[:] = sum(sent[turn] for sent in self._sent)
        self._done[rank] += 1
        self.sums += 1
        return True
