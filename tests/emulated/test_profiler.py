"""The GPU's timer, on a device whose clock moves by a known amount for each kernel."""

import json
from functools import partial

import pytest

import warpnet as wn
from benchmarks import profiler as benchmark
from benchmarks.harness.trace import Activity, split_calls
from tests.emulated import kernels
from tests.profiler import on_gpu
from tuning.synthetic_network import Shape
from warpnet.backends.cuda import probe
from warpnet.backends.numpy import CPU
from warpnet.core.operands import Heads
from warpnet.profiler import ceilings, timing, workloads
from warpnet.profiler.cpu import CpuTimer
from warpnet.profiler.cuda import CudaTimer

NANOSECONDS = {"stamp": 900, "map": 1500, "gemm": 20_000, "gemv": 5000, "project": 4000, "attention": 9000}


def lasts(kernel):
    return NANOSECONDS.get(kernel.partition(".")[0].partition("_")[0], 2500)


@pytest.fixture(autouse=True)
def trace(monkeypatch):
    """Every kernel that has run. The clock starts where a float64 would have lost its nanoseconds."""
    ran = [Activity(0, 1 << 60, "")]

    def run(kernel, call):
        ran.append(Activity(ran[-1].end, ran[-1].end + lasts(call.name), call.name))
        kernel(call)

    def stamp(call):
        call.view(call.out, (8,), "uint8", log=call.writes)[:] = list(ran[-1].end.to_bytes(8, "little"))

    timed = {name: partial(run, kernel) for name, kernel in (kernels._KERNELS | {"stamp": stamp}).items()}
    monkeypatch.setattr(kernels, "_KERNELS", timed)
    monkeypatch.setattr(probe, "gpus", lambda: [{"name": "An emulated card"}])
    monkeypatch.setattr(timing, "_FEWEST_RUNS", 1)
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(benchmark, "CALLS", 2)
    monkeypatch.setattr(ceilings, "_known", {})
    for timer in CpuTimer, CudaTimer:
        monkeypatch.setattr(timer, "square_product", lambda *_: (128, 128, 128))
        monkeypatch.setattr(timer, "streamed_bytes", lambda _: 1)
    return ran


def check_times(part, backend):
    """Each op has its own kernels' time, and the whole graph is the very one that the model ran."""
    expected = [1e-9 * sum(map(lasts, op.kernels)) for op in part.ops]
    assert [op.seconds for op in part.ops] == pytest.approx(expected)
    assert part.graph_seconds == pytest.approx(sum(expected))

    def schedules(stamped):
        graphs = [graph for graph in backend.gpu.graphs if (graph[0][0] == "stamp") == stamped]
        flags = "early", "dry_run", "blocks", "backwards", "weight_is_constant"
        return [[(k, *map(p.get, flags)) for k, p in graph if k not in ("copy", "stamp")] for graph in graphs]

    names = [kernel for op in part.ops for kernel in op.kernels]
    assert any(real in schedules(True) and [name for name, *_ in real] == names for real in schedules(False))


@pytest.mark.parametrize("name", on_gpu.INPUTS)
def test_an_encoder(either_backend, name):
    part = on_gpu.encoder(name)
    check_times(part, either_backend)
    assert any("stats" in op.name for op in part.ops) == either_backend.target.hopper


def test_a_decoder(either_backend):
    check_times(on_gpu.decoder(), either_backend)


def test_eager_ops_a_graph_and_the_ceilings(backend):
    part = on_gpu.eager_ops_and_a_graph()
    assert len(part.ops) == 2 and part.ops[0].kernels != part.ops[1].kernels
    limits = part.ceilings
    found = limits.flops_per_second["float16"], limits.bytes_per_second, limits.launch_seconds
    assert found == pytest.approx((2 * 128**3 / 20e-6, 256 * 4096 * 2 / 4e-6, 1.5e-6))
    assert backend.gpu.used < 1 << 16


@pytest.mark.parametrize("shape", [(3,), (7, 50_001)])
def test_noise_is_the_cpus(backend, shape):
    found, expected = (workloads.noise(device, shape, "bfloat16").numpy() for device in (backend, CPU))
    assert found.tobytes() == expected.tobytes()


def test_each_op_runs_in_a_range(backend):
    x = wn.tensor([[1.0] * 8] * 2, "float16", "cuda")
    with wn.profile():
        wn.graph(lambda x: wn.ops.softmax(x * 2) + x.rows(0, 1))(x)
    assert backend.gpu.ranges[:5] == [
        "warpnet graph",
        "multiply [2 x 8]",
        "softmax [2 x 8]",
        "add [2 x 8]",
        "timed graphs",
    ]
    assert "warpnet ceiling" in backend.gpu.ranges


def test_no_room_to_time_a_call_leaves_its_result(backend):
    x = wn.tensor([1.0] * 1024, "float32", "cuda")
    with pytest.raises(wn.OutOfMemoryError), wn.profile():
        y = x + x
        backend.gpu.capacity = backend.gpu.used
    assert (y.numpy() == 2).all()


def test_the_comparison_with_cupti(backend, trace, tmp_path):
    def watch(call, calls, kernels, slower=""):
        call()
        start = len(trace)
        for _ in range(calls):
            call()
        seen = [kernel._replace(end=kernel.end + 9000 * (kernel.name == slower)) for kernel in trace[start:]]
        return split_calls([*seen, Activity(0, 5, "Memcpy HtoD")], calls, kernels)

    decoder = benchmark.decoder_case(Shape(1, 64, 64, Heads(2, 1, 64), 128), prompt=64)
    for case in (*benchmark.bert_cases(tmp_path, layers=1, width=64, batches=[2]), decoder):
        *lines, whole = benchmark.compare(case, watch)
        assert len(lines) == len(case.report.passes[-1].rows)
        for line in (*lines, whole):
            assert line["agrees"] and line["profiler_us"] == pytest.approx(line["cupti_us"])
        benchmark.save(case, tmp_path)
        assert json.loads((tmp_path / f"{case.name}.json").read_text())["passes"]
    lines = benchmark.compare(decoder, partial(watch, slower="feed"))
    assert [line["name"] for line in lines if not line["agrees"]] == ["feed [1]"]
    assert split_calls(trace[1:6], 2, 2) is None
