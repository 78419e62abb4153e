"""Dropped memory is neither handed out nor freed while other work still depends on that."""

import gc

import numpy as np
import pytest

import warpnet as wn
from warpnet.backends import get_backend
from warpnet.backends.cuda.runtime import whole_waits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("use", ["op", "graph input", "graph constant"])
def test_a_dropped_tensor_outlives_the_work_queued_on_another_stream(use):
    cupy = pytest.importorskip("cupy")
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    busy, ones = wn.tensor(np.eye(4096), "float32", "cuda"), np.ones(1 << 20, np.float32)
    zeros, doubled = wn.tensor(0 * ones, device="cuda"), wn.graph(lambda x: x + x)
    for _ in range(10):
        with first:
            held = [wn.tensor(ones, device="cuda") * 1]
        with second:
            adding = wn.graph(lambda x: x + held[0] + held[0])  # noqa: B023
            adding(zeros)
            for _ in range(4):
                busy @ busy
            y = {"op": lambda x: x + x, "graph input": doubled, "graph constant": lambda _: adding(zeros)}[use](held[0])  # noqa: B023
        held.clear()
        adding = None
        with first:
            others = [zeros + 7 for _ in range(4)]
        with second:
            assert (y.numpy() == 2).all()
        del others


def test_a_tensor_and_its_last_stream_may_be_collected_together():
    cupy = pytest.importorskip("cupy")
    for _ in range(20):
        stream = cupy.cuda.Stream(non_blocking=True)
        cycle = [wn.tensor(np.ones(4096, np.float32), device="cuda")]
        with stream:
            doubled = cycle[0] * 2
            assert (doubled.numpy() == 2).all()
        cycle.append(cycle)
        del stream, cycle, doubled
        gc.collect()


def test_no_memory_is_freed_while_linked_gpus_are_started():
    gpu = get_backend("cuda").gpu
    with gpu.active():
        memories = [gpu.allocate(1 << 20, lasting=True), gpu.allocate_pinned(1 << 20)[8:]]
    with whole_waits.alone():
        memories.clear()
        assert {"Memory", "PinnedMemory"} <= {type(each).__name__ for each in whole_waits._dropped}
    assert not whole_waits._dropped
