"""Which graph serves a step, and who waits for one to be compiled."""

import threading
import time

import pytest

from tests.engine.rig import Rig
from warpnet.engine import Speculation


@pytest.fixture
def rig():
    rig = Rig(pads_to_buckets=True)
    yield rig
    rig.engine._graphs.close()


@pytest.mark.parametrize("speculation", [None, Speculation(None, 3)])
def test_several_callers_never_wait_for_a_shape_that_a_larger_graph_holds(speculation):
    rig, gate, compilers = Rig(pads_to_buckets=True, speculation=speculation), threading.Event(), set()
    rig.gpu.on_compile = lambda shape: compilers.add(threading.current_thread().name) or gate.wait(10)
    steady = [rig.add([stem], 5000) for stem in range(2)]
    for stem, length in enumerate((3, 40, 200, 700, 3000)):
        rig.add_batch([[stem + 2] * length] * (1 + 3 * stem), 4)
        rig.advance(3)
    rig.steps_until(lambda: len(rig.scheduler.running) == 2)
    rig.advance()
    assert compilers == {"warpnet-compiler"}
    assert rig.gpu.graphs[-1][0].sequences == 8

    gate.set()
    rig.steps_until(lambda: time.sleep(0.001) or rig.gpu.graphs[-1][0].sequences == 2)
    for request in steady:
        rig.scheduler.end(request, "cancelled")
    rig.finish()
    rig.engine._graphs.close()


def test_a_larger_graph_goes_on_serving_a_shape_that_fails_to_compile(rig):
    rig.gpu.on_compile = lambda shape: 1 / 0
    requests = [rig.add([stem] * 3, 30) for stem in range(2)]
    rig.finish()
    assert [request.reason for request in requests] == ["length", "length"]


def test_a_lone_caller_gets_the_same_graphs_each_time(rig):
    for _ in range(2):
        rig.add_batch([[1] * 5, [2] * 9], 3)
        rig.finish()
    half = len(rig.gpu.graphs) // 2
    assert rig.gpu.graphs[:half] == rig.gpu.graphs[half:]
    assert rig.gpu.graphs[0][0].tokens == 16


def test_after_warming_up_a_short_request_compiles_nothing():
    rig, compiled = Rig(pads_to_buckets=True), []
    rig.engine.warm_up()
    rig.gpu.on_compile = compiled.append
    for length in (1, 30, 100, 500):
        rig.add([length % 23] * length, 20)
        rig.finish()
    assert compiled == []
