"""When a dropped buffer's memory must wait for a stream, and that this stream is still there."""

import gc
from contextlib import nullcontext

import pytest

from warpnet.backends.cuda.runtime.buffer import SharedBuffer


class Stream:
    """Like CuPy's, it is destroyed by its finaliser."""

    def __init__(self, name, log):
        self.ptr, self.log = name, log

    def record(self):
        pass

    def wait_event(self, event):
        pass

    def __del__(self):
        self.log.append(f"destroyed {self.ptr}")


class Device(list):
    active = nullcontext

    def hold(self, owner, stream):
        self.append(f"{owner} waits for {stream.ptr}")


@pytest.mark.parametrize("in_a_cycle", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
def test_memory_waits_for_its_last_stream_before_that_is_destroyed(pooled, in_a_cycle):
    log = Device()
    other = Stream("other", log)
    held = [SharedBuffer(0, "memory", log, Stream("pool", []) if pooled else None)]
    held[0].use_on(other)
    held.append(held if in_a_cycle else None)
    del held, other
    gc.collect()
    assert log == ["memory waits for other", "destroyed other"]


def test_memory_that_is_back_on_its_pools_stream_waits_for_nothing():
    log, pool = Device(), Stream("pool", [])
    buffer = SharedBuffer(0, "memory", log, pool)
    buffer.use_on(Stream("other", log))
    buffer.use_on(pool)
    del buffer
    assert log == ["destroyed other"]
