"""The profiler on a real card. `python -m benchmarks.profiler` compares its times with CUPTI's."""

import time

import numpy as np
import pytest

import warpnet as wn
from tests.profiler import on_gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", on_gpu.INPUTS)
def test_an_encoder(name):
    on_gpu.encoder(name)


def test_a_decoder():
    on_gpu.decoder()


def test_eager_ops_a_graph_and_the_ceilings():
    """The limits take in every card from compute capability 8.0 on."""
    limits = on_gpu.eager_ops_and_a_graph().ceilings
    assert 5e12 < limits.flops_per_second["float16"] < 3e15
    assert 1e11 < limits.bytes_per_second < 1e13
    assert 2e-7 < limits.launch_seconds < 1e-5


def test_times_agree_with_the_hosts_clock():
    """Products long enough that the host's own work, and the copies in and out of the graph, hardly show."""
    values = np.random.default_rng(0).standard_normal((4096, 4096), np.float32) / 64
    x = wn.tensor(values, "float16", "cuda")

    @wn.graph
    def chain(y):
        for _ in range(12):
            y = wn.ops.linear(y, x)
        return wn.ops.relu(y.rows(0, 1))

    def wall():
        started = time.perf_counter()
        chain(x).numpy()
        return time.perf_counter() - started

    with wn.profile() as report:
        chain(x)
    (part,) = report.passes
    assert part.graph_seconds == pytest.approx(np.median([wall() for _ in range(9)]), rel=0.25)
    assert part.op_seconds == pytest.approx(part.graph_seconds, rel=0.15)
    assert [(row.count, row.bound) for row in part.rows] == [(12, "compute"), (1, "launch")]
    assert 0.6 < part.rows[0].roofline_share < 1.15
