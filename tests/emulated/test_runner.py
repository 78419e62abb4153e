"""The runner's lanes and the replay of `warpnet.graph`: every result is right, whatever comes before or after it."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpnet as wn
from warpnet.backends.cuda.runtime import runner as runner_module

SMALL, LARGE = 8, runner_module._DIRECT_BYTES // 16 + 1  # rows that kernels move themselves, and that are copied


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, (count, 4)).astype(np.float32)


@pytest.fixture
def runner(backend):
    return backend.runner(lambda factor, x: (x + 1) * factor)


def check(runner, count, seed=0, factor=2):
    x = rows(count, seed)
    assert_array_equal(runner.submit(factor, x).result(), (x + 1) * factor, strict=True)


@pytest.mark.parametrize("count", [SMALL, LARGE])
def test_results_stay_valid_and_inputs_may_be_reused(runner, count):
    x, pendings = rows(count), []
    for seed in range(7):
        x[:] = rows(count, seed)
        pendings.append(runner.submit(2, x, rows=count - seed))
    results = {seed: pendings[seed].result() for seed in (6, 0, 3, 5, 1, 2, 4)}
    check(runner, count, seed=9)
    for seed, result in results.items():
        assert_array_equal(result, (rows(count, seed)[: count - seed] + 1) * 2)


def test_two_submissions_overlap_and_one_at_a_time_needs_one_lane(backend):
    runner = backend.runner(lambda factor, x: (x + 1) * factor)
    for seed in range(3):
        check(runner, SMALL, seed)
    assert len(backend.gpu.graphs) == 1
    for _ in range(5):
        runner.submit(2, rows(SMALL))
    lanes = [stream for stream in backend.gpu.streams.values() if stream is not backend.gpu.current]
    assert [len(stream.work) for stream in lanes] == [1, 1]
    assert len(backend.gpu.graphs) == 2


@pytest.mark.parametrize("count", [SMALL, LARGE])
def test_a_dropped_pending_is_harmless(runner, count):
    for seed in range(5):
        runner.submit(2, rows(count, seed))
        check(runner, count, seed + 10)


def test_a_pending_outlives_its_runner_whose_memory_is_then_free(backend):
    weight = backend.upload(rows(1), lasting=True)
    pending = backend.runner(lambda _, x, weight=weight: x + weight).submit(None, rows(SMALL))
    del weight
    gc.collect()
    assert backend.gpu.used == 0
    assert_array_equal(pending.result(), rows(SMALL) + rows(1))


def test_many_threads(runner):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: check(runner, (3, SMALL, LARGE)[seed % 3], seed, 1 + seed % 2), range(120)))


def test_the_least_recently_used_graph_is_evicted(backend, runner, monkeypatch):
    monkeypatch.setattr(runner_module, "_MAX_GRAPHS", 2)
    for count, built in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        check(runner, count)
        assert len(backend.gpu.graphs) == built


def test_memory_grows_without_spoiling_older_graphs(backend, runner):
    counts = [SMALL, 100, LARGE - 1, *range(LARGE, 4 * LARGE, LARGE // 3)]
    for seed, count in enumerate([*counts, *counts]):
        check(runner, count, seed)
    assert len(backend.gpu.graphs) == len(counts)
    assert backend.gpu.used < 4 * 3 * rows(max(counts)).nbytes


@pytest.mark.parametrize("count", [0, SMALL, LARGE])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: b,
        lambda a, b: a + b,
        lambda a, b: (a + b).to(dtype="float16"),
        lambda a, b: (a * b).rows(a.shape[0] // 2, a.shape[0]),
    ],
    ids=["input", "sum", "float16", "view"],
)
def test_any_tensor_may_be_the_output(backend, function, count):
    arrays = rows(count, 1), rows(count, 2)
    found = backend.runner(lambda _, a, b: function(a, b)).submit(None, *arrays).result()
    assert_array_equal(found, function(*map(wn.tensor, arrays)).numpy(), strict=True)


@pytest.mark.parametrize("count", [0, SMALL, LARGE])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_a_constant_may_be_the_output(backend, dtype, count):
    values = rows(count + 1).astype(dtype)
    constant = backend.upload(values, lasting=True).rows(1, count + 1)
    found = backend.runner(lambda _, x: constant).submit(None, rows(SMALL)).result()
    assert_array_equal(found, values[1:], strict=True)


def test_running_out_of_memory_leaves_it_usable(backend, runner):
    backend.gpu.capacity = 1 << 16
    earlier = runner.submit(2, rows(SMALL))
    for _ in range(3):
        with pytest.raises(wn.OutOfMemoryError):
            runner.submit(2, rows(LARGE))
        check(runner, SMALL, seed=1)
    assert_array_equal(earlier.result(), (rows(SMALL) + 1) * 2)
    backend.gpu.capacity = 1 << 30
    check(runner, LARGE)


def test_a_batch_that_fits_runs_whatever_ran_before(backend, runner):
    check(runner, 1000)
    backend.gpu.capacity = backend.gpu.used * 3 // 2
    check(runner, 1200)
    check(runner, 1000)


@pytest.mark.parametrize("count", [SMALL, LARGE])
@pytest.mark.parametrize("started", [False, True])
def test_an_interrupt_while_submitting_spoils_nothing(backend, runner, count, started):
    start, interrupts = backend.gpu.start_graph, iter([False, True, False, True, True])

    def start_graph(*arguments):
        interrupted = next(interrupts, False)
        if started or not interrupted:
            start(*arguments)
        if interrupted:
            raise KeyboardInterrupt

    backend.gpu.start_graph, pendings = start_graph, {}
    for seed in range(8):
        with suppress(KeyboardInterrupt):
            pendings[seed] = runner.submit(2, rows(count, seed))
    assert list(pendings) == [0, 2, 5, 6, 7]
    for seed, pending in pendings.items():
        assert_array_equal(pending.result(), (rows(count, seed) + 1) * 2)


def test_graph_replays_one_recording_and_keeps_results_apart(backend):
    def function(x, y):
        hidden = wn.ops.linear(x, y)
        return hidden + 1, hidden.rows(1, 3), x

    replayed, results = wn.graph(function), []
    for seed in range(4):
        x, y = wn.tensor(rows(6, seed), device="cuda").rows(1, 6), wn.tensor(rows(3, seed), device="cuda") + 1
        if seed % 2:
            backend.gpu.current = backend.gpu.new_stream()
        results.append(replayed(x, y))
    assert len(backend.gpu.graphs) == 1
    for seed, found in reversed(list(enumerate(results))):
        for tensor, wanted in zip(
            found, function(wn.tensor(rows(6, seed)[1:]), wn.tensor(rows(3, seed) + 1)), strict=True
        ):
            assert_array_equal(tensor.numpy(), wanted.numpy(), strict=True)


def test_each_choice_of_kernels_has_its_own_graph(backend, runner):
    replayed = wn.graph(lambda x: x + 1)
    for kernels in ("auto", "portable", "auto"):
        with wn.use_kernels(kernels):
            check(runner, SMALL)
            assert_array_equal(replayed(wn.tensor([1.0], device="cuda")).numpy(), [2])
    assert len(backend.gpu.graphs) == 4
