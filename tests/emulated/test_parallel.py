"""A decoder that is split among GPUs: ranks in turn on one, and ranks on several with NCCL between them."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import warpnet as wn
from tests.emulated.linked import LinkedDevice, Nccl
from tests.parallel.checkpoints import DATA, GREEDY, IDS, assert_near, assert_same, widened
from tests.parallel.test_models import FOREIGN, talker  # noqa: F401
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.runtime import link, nccl, whole_waits
from warpnet.engine.forecast import Forecast

TWO = ["cuda:0", "cuda:1"]


@pytest.fixture
def gpus(monkeypatch):
    """Four emulated H100s. Graphs are compiled only as they are needed."""
    gpus = [LinkedDevice(index) for index in range(4)]
    monkeypatch.setattr(probe, "_opened", {gpu.index: CudaBackend(gpu, 132, hopper=True) for gpu in gpus})
    monkeypatch.setattr(link, "_links", {})
    for name in "standby", "lone", "after":
        monkeypatch.setattr(Forecast, name, lambda *_: [])
    return gpus


@pytest.fixture(autouse=True)
def library(gpus, monkeypatch):
    library = Nccl(gpus)
    monkeypatch.setattr(nccl, "library", lambda: library)
    return library


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return widened("llama-3", tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize("indices", ["00", "01", "0123", "1010", "0111"])
def test_any_placing_of_the_ranks_matches_the_cpu(folder, library, indices):
    split = wn.load(folder, [f"cuda:{index}" for index in indices], "float32")
    assert_same(split, wn.load(folder, "cpu"), 1e-4)
    assert bool(library.sums) == (indices != "00") and split.forward([3]).device == f"cuda:{indices[0]}"


def test_a_layer_has_two_sums_even_with_a_shared_expert(library, tmp_path):
    folder = widened("qwen3.5-moe", tmp_path)
    split = wn.load(folder, TWO, "float32")
    assert_same(split, wn.load(folder, "cpu"), 1e-4)
    before = library.sums
    split.forward(IDS[:9])
    assert library.sums - before == 2 * 2 * len(TWO)


@pytest.mark.parametrize("name", FOREIGN)
def test_other_programs_formats(name):
    found, expected = (wn.load(DATA / name, device, "float32").forward(IDS[:20]) for device in (TWO, "cpu"))
    assert_near(found.numpy(), expected.numpy(), 1e-4)


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_quantised_matrices_wait_on_the_host_until_they_are_split(talker, gpus, monkeypatch, quantize):  # noqa: F811
    from warpnet.models import sharding

    held, shard = [], sharding.shard
    monkeypatch.setattr(sharding, "shard", lambda *given: held.append(given[0].blocks[0].mlp) or shard(*given))
    split, whole = (wn.load(talker, device, "float32", quantize) for device in (TWO, "cuda:2"))
    assert_near(split.forward(IDS[:20]).numpy(), whole.forward(IDS[:20]).numpy(), 1e-4)
    assert held[0].up.weight.device == held[0].down.weight.device == "cpu"


def test_masks_drafts_and_other_threads_reach_every_gpu(talker):  # noqa: F811
    split, whole = wn.load(talker, TWO, "float32", speculate="ngram"), wn.load(talker, "cpu")
    calls = [
        lambda model: model.generate("hello", regex="[a-f]{3}[k-t]{4}", temperature=0).text,
        lambda model: model.generate(IDS[:9] * 3, max_new_tokens=12, temperature=1, seed=1).token_ids,
        lambda model: model.forward(IDS[:20]).numpy().argmax(1).tolist(),
    ]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda call: call(split), calls)) == [call(whole) for call in calls]


def test_max_memory_holds_on_each_gpu_and_all_is_given_back(tmp_path, gpus):
    folder, ceiling = widened("llama", tmp_path, intermediate_size=2048), 6_500_000
    with pytest.raises(wn.OutOfMemoryError, match="max_memory"):
        wn.load(folder, "cuda:0", "float32", max_memory=ceiling)
    model = wn.load(folder, TWO, "float32", max_memory=ceiling)
    model.generate_batch([[token] * 70 for token in range(3)], max_new_tokens=2)
    history = model._generator.engine()._cache.tensors.tokens.nbytes  # which max_memory does not count
    for gpu in gpus[:2]:
        assert 0.7 * ceiling < gpu.used - history <= ceiling
    del model
    deadline = time.monotonic() + 10
    while (used := max(gpu.used for gpu in gpus)) > 32 and time.monotonic() < deadline:
        gc.collect()
    assert used == 32  # the link's own


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("how", ["fault", "stall", "launch"])
def test_a_gpu_that_fails_gives_an_error_and_nccl_is_aborted(folder, gpus, library, monkeypatch, failing, how):
    model = wn.load(folder, TWO, "float32")
    expected = model.generate(IDS[:9], max_new_tokens=3, **GREEDY).token_ids
    with monkeypatch.context() as patch:
        if how == "fault":
            patch.setattr(gpus[failing], "fault", message := "an illegal memory access")
        elif how == "stall":
            patch.setattr(link, "_PATIENCE_SECONDS", 0.5)
            patch.setattr(gpus[failing], "stalled", message := "did not end a step")
        else:
            patch.setattr(gpus[failing], "streams", {})
            message = ""
        for call in (lambda: model.generate(IDS[:9], max_new_tokens=3, **GREEDY)), (lambda: model.forward([3])):
            with pytest.raises(wn.DeviceError, match=f"cuda:0,cuda:1 has stopped, .*{message}"):
                call()
        assert all(library.aborted.acquire(timeout=10) for _ in TWO)
    for gpu in gpus[:2]:
        gpu.wait(link._stream_of(gpu))
    assert wn.load(folder, TWO, "float32").generate(IDS[:9], max_new_tokens=3, **GREEDY).token_ids == expected


def test_a_reservation_that_is_dropped_during_a_launch_goes_after_it(gpus):
    reservation = probe._opened[0].reserve((1000,), "uint8")
    reservation.commit(1000)
    with whole_waits.alone():
        del reservation
        assert gpus[0].used == 1000
    assert gpus[0].used == 0


def test_a_finaliser_waits_for_the_launch_even_in_a_garbage_cycle():
    freed = []
    cycle = [whole_waits.Held(type("Memory", (), {"__del__": lambda _: freed.append(True)})())]
    cycle.append(cycle)
    with whole_waits.alone():
        del cycle
        gc.collect()
        assert not freed
    assert freed


def test_a_gpu_without_room_stops_no_other(folder, gpus):
    model = wn.load(folder, TWO, "float32")
    model.forward(IDS[:5])
    gpus[1].capacity = gpus[1].used
    with pytest.raises(wn.OutOfMemoryError):
        model.forward(IDS)
    gpus[1].capacity = 1 << 32
    assert_near(model.forward(IDS).numpy(), wn.load(folder, "cpu").forward(IDS).numpy(), 1e-4)


def test_what_cannot_be_linked_is_refused(folder, library, monkeypatch):
    with pytest.raises(wn.UnsupportedError, match="cannot be split between cpu and cuda:0"):
        wn.load(folder, ["cpu", "cuda:0"])
    probe._opened[3]._multiprocessors = 108
    with pytest.raises(wn.UnsupportedError, match="cuda:0,cuda:3 are different kinds of card"):
        wn.load(folder, ["cuda:0", "cuda:3"])
    monkeypatch.setattr(library, "ncclCommInitAll", lambda *_: 2)
    with pytest.raises(wn.DeviceError, match="NCCL failed: unhandled system error"):
        wn.load(folder, TWO)
