"""A model on a GPU outlives faults, and gives back what it took. Each test also runs, smaller, on the emulated card."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from tests.emulated.device import EmulatedDevice
from tests.forking import assert_refused_after_a_fork
from tests.models import tiny
from tests.tasks import folders, scripted
from warpnet.backends import get_backend
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.runtime import runner

IMPOSSIBLE_BYTES = 1 << 42  # fails at once, so other processes on the card lose nothing


@pytest.fixture(autouse=True, params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def real(request, monkeypatch):
    """Whether `"cuda"` is a real card."""
    if request.param == "emulated":
        device = EmulatedDevice()
        device.graphs = deque(maxlen=0)  # a record of every graph would count as a leak
        monkeypatch.setitem(probe._opened, 0, CudaBackend(device, 132, hopper=True))
        monkeypatch.setattr(probe, "_cuda_process", os.getpid())
        monkeypatch.setattr(CudaBackend, "traits", replace(CudaBackend.traits, batch_tokens=128))
    return request.param == "real"


@pytest.fixture
def held(real, monkeypatch):
    """A function that counts the bytes allocated since now and still held. Other processes do not disturb it."""
    gpu, sizes = get_backend("cuda").gpu, weakref.WeakKeyDictionary()
    allocate = gpu.allocate

    def counted(nbytes, **options):
        sizes[buffer := allocate(nbytes, **options)] = nbytes
        return buffer

    monkeypatch.setattr(gpu, "allocate", counted)
    return lambda: sum(sizes.values())


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return folders.make_folder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return scripted.make_folder(tmp_path_factory.mktemp("decoder"))


def token_ids(count, length, seed=0):
    return np.random.default_rng(seed).integers(1, 48, size=(count, length))  # 0 is padding


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_out_of_memory_leaves_a_model_usable(encoder, monkeypatch):
    model, small, large = wn.load(encoder, "cuda"), token_ids(1, 3), token_ids(30, 40)
    expected = model.embed(small), wn.load(encoder, "cuda").embed(large)
    tall = wn.tensor(np.ones((1 << 20, 8), np.float16), device="cuda")
    with pytest.raises(wn.OutOfMemoryError, match="cuda:0 is out of memory"):
        wn.ops.linear(tall, tall)
    gpu = get_backend("cuda").gpu
    allocate = gpu.allocate
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "allocate", lambda _, **options: allocate(IMPOSSIBLE_BYTES, **options))
        for call in (lambda: model.embed(large), lambda: wn.load(encoder, "cuda")):
            with pytest.raises(wn.OutOfMemoryError, match="cuda:0 is out of memory"):
                call()
    assert_array_equal(model.embed(small), expected[0])
    assert_array_equal(model.embed(large), expected[1])


def test_ctrl_c_in_the_middle_of_embedding_leaves_a_model_usable(encoder, real):
    model, ids = wn.load(encoder, "cuda"), token_ids(2000 if real else 8, 40)
    expected = model.embed(ids)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in np.linspace(0.005, 0.05, 10 if real else 3):
            timer = threading.Timer(delay, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
            deadline = time.monotonic() + 10
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while time.monotonic() < deadline:
                    model.embed(ids[::-1])
            assert_array_equal(model.embed(ids), expected)
    finally:
        signal.signal(signal.SIGINT, usual)


def test_deleting_a_model_returns_its_memory(tmp_path, decoder, held):
    table, rows = "bert.embeddings.word_embeddings.weight", 1 << 19
    folder = tiny.altered(
        "bert",
        tmp_path,
        config={"vocab_size": rows},
        tensors=lambda tensors: tensors | {table: np.resize(tensors[table], (rows, 64))},
    )
    backend, table_bytes = get_backend("cuda"), rows * 64 * 2

    def returned_to_the_driver():
        models = [wn.load(folder, "cuda"), wn.load(decoder, "cuda")]
        models[0].embed(token_ids(9, 40))
        assert models[1].generate("g").text == "xENDyz"
        assert held() > table_bytes
        before = backend.free_bytes()
        models.clear()
        gc.collect()
        assert held() == 0
        return backend.free_bytes() - before >= table_bytes

    assert any(returned_to_the_driver() for _ in range(4))  # another process may take memory in between


def test_eight_threads_over_two_models_give_single_threaded_results(encoder, decoder, real):
    def work(models, seed):
        """A quarter of the calls load their own model, while the others build graphs for new shapes."""
        which = seed % 2
        model = wn.load((encoder, decoder)[which], "cuda") if seed % 8 < 2 else models[which]
        if which:
            return model.generate("a" * seed + "gs"[seed // 2 % 2]).token_ids
        return model.embed(token_ids(1 + seed * (7 if real else 1), 1 + seed % 40, seed))

    def fresh():
        return wn.load(encoder, "cuda"), wn.load(decoder, "cuda")

    seeds = range(96 if real else 12)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, [fresh()] * len(seeds), seeds))
    alone = fresh()
    for seed in seeds:
        assert_array_equal(found[seed], work(alone, seed), f"call {seed}")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_a_fork_fails_at_once(encoder):
    model = wn.load(encoder, "cuda")
    expected = model.embed("cat")
    assert_refused_after_a_fork(
        lambda: model.embed("cat"), lambda: model.embed(["a"] * 9), lambda: wn.load(encoder, "cuda")
    )
    assert_array_equal(model.embed("cat"), expected)


@pytest.mark.parametrize(("calls", "graphs_kept"), [(100_000, runner._MAX_GRAPHS), (1000, 2)])
def test_calls_of_varying_shape_leak_nothing(encoder, held, real, monkeypatch, calls, graphs_kept):
    monkeypatch.setattr(runner, "_MAX_GRAPHS", graphs_kept)
    model, random = wn.load(encoder, "cuda"), np.random.default_rng(0)
    inputs = [token_ids(count, length) for count, length in random.integers(1, (7, 41), (250 if real else 10, 2))]

    def usage_after(rounds):
        for _ in range(rounds):
            for ids in inputs:
                model.embed(ids)
        gc.collect()
        return np.array([held(), sys.getallocatedblocks(), resident_bytes()])

    before = usage_after(2)
    device_bytes, objects, host_bytes = usage_after(calls // len(inputs) if real else 2) - before
    assert device_bytes == 0
    assert objects < 900  # fewer than one for each call
    assert host_bytes < 16 << 20


def test_ten_times_the_input_costs_ten_times_at_most(encoder, held, real):
    model, ids = wn.load(encoder, "cuda"), token_ids(100_000 if real else 200, 24)

    def cost(inputs):
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            model.embed(inputs)
            seconds.append(time.perf_counter() - began)
        tracemalloc.start()
        try:
            model.embed(inputs)
            return np.array([min(seconds), tracemalloc.get_traced_memory()[1], held()])
        finally:
            tracemalloc.stop()

    usual = cost(ids[: len(ids) // 10])
    seconds, host_bytes, device_bytes = cost(ids) / usual
    assert seconds < 30  # leaves room for a busy machine; a quadratic step would give 100
    assert host_bytes < 11
    assert device_bytes < 1.5


def test_a_forward_pass_loads_neither_nvrtc_nor_cublas(encoder, decoder, real):
    script = """if True:
        import re, sys, warpnet as wn
        device, encoder, decoder = sys.argv[1:]
        if device == "cuda":  # importing CuPy looks for cuTENSOR, and on the way loads any cuBLASLt that it finds
            import cuda.pathfinder as finder
            usual = finder.load_nvidia_dynamic_lib
            def load(name):
                if name == "cutensor":
                    raise finder.DynamicLibNotFoundError(name)
                return usual(name)
            finder.load_nvidia_dynamic_lib = load
        wn.load(encoder, device).embed(["the cat", "sat"] * 9)
        wn.load(decoder, device).generate("g")
        x = wn.tensor([[1.0, 2.0]], "float16", device)
        wn.ops.softmax(wn.ops.linear(x, x) + 1).to(dtype="float32").numpy()
        with open("/proc/self/maps") as maps:
            print(*sorted(set(re.findall(r"/lib(nvrtc|nvJitLink|cublas|cudnn|torch|cuda(?=\\.so))", maps.read()))))
    """
    command = [sys.executable, "-c", script, "cuda" if real else "cpu", encoder, decoder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == (["cuda"] if real else [])  # the driver shows that the search works
