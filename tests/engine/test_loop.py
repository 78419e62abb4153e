"""The loop, as it runs on a GPU, with the toy device in the runner's place."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

import warpnet as wn
from tests.engine import toy
from warpnet.core import paging
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.operands import STARTS, Heads
from warpnet.core.step import Entry, Sampling, unpack_step
from warpnet.core.tensor import Tensor
from warpnet.engine import Engine, Request, memory

NETWORK = SimpleNamespace(layers=1, heads=Heads(1, 1, 2048), max_tokens=4096, position_offset=lambda length: 0)
PAGE_BYTES = 1 << 20


class Gpu:
    """A backend, its reservation and its runner. `log` has each submission and each result."""

    name, replays_graphs, tensor = "cuda:0", True, None

    def __init__(self, free=1 << 40):
        self.free, self.refuses_over, self.committed = free, free, 0
        self.device, self.log, self.faults, self.kernels = toy.Device(), [], {}, set()

    def free_bytes(self):
        return self.free - self.committed

    def reserve(self, shape, dtype):
        return self

    def commit(self, nbytes):
        if nbytes > self.refuses_over:
            raise wn.OutOfMemoryError("taken by another process")
        self.committed = nbytes

    def upload(self, array, lasting=False):
        return Tensor(array.shape, "int32", self, array)

    def download(self, tensor):
        return tensor._memory[tensor._offset :][: tensor.size].reshape(tensor.shape)

    def runner(self, function, ordered):
        assert ordered
        return self

    def submit(self, capacity, packed, rows):
        number = sum(kind == "submit" for kind, _ in self.log)
        self._note("submit", number)
        self.kernels.add(KERNEL_CHOICE.get())
        ids, _, histories = unpack_step(capacity, self.upload(packed))
        starts, entries = histories.sequences.table.numpy()[STARTS:], []
        for index, (length, first, slot, *_) in enumerate(histories.rows.numpy()[:rows].tolist()):
            pages = histories.pages.numpy()[first : first - (-length // paging.PAGE_TOKENS)].tolist()
            assert max(pages) < self.committed // PAGE_BYTES
            entries.append(Entry(ids.numpy()[starts[index] : starts[index + 1]].tolist(), length, pages, slot))
        sampled = np.array(self.device.run(entries))
        return SimpleNamespace(result=lambda: self._note("result", number) or sampled)

    def _note(self, *event):
        self.log.append(event)
        if event in self.faults:
            raise self.faults[event]


@pytest.fixture
def start():
    engines = []
    yield lambda gpu: engines.append(Engine(NETWORK, gpu, "float32")) or engines[-1]
    for engine in engines:
        engine.close()


def run(engine, prompts, new, end_ids=(), on_token=None):
    done = SimpleQueue()
    requests = [Request(list(p), len(p) + new, Sampling(), frozenset(end_ids), done.put, on_token) for p in prompts]
    engine.submit(requests)
    assert {done.get(timeout=60) for _ in requests} == set(requests)
    return requests


def test_the_next_step_starts_before_the_last_is_collected(start):
    (request,) = run(start(gpu := Gpu()), [[1, 2]], 3)
    assert request.tokens == toy.continuation([1, 2], 5)
    assert gpu.log == [("submit", 0), ("submit", 1), ("result", 0), ("submit", 2), ("result", 1), ("result", 2)]


def test_the_cpu_does_not_run_ahead(start):
    cpu = Gpu()
    cpu.replays_graphs = False
    run(start(cpu), [[1, 2]], 2)
    assert cpu.log == [("submit", 0), ("result", 0), ("submit", 1), ("result", 1)]


def test_what_ran_past_a_stop_is_discarded(start):
    engine = start(Gpu())
    for stem in range(10):
        (request,) = run(engine, [[stem]], 500, [5, 7])
        assert (request.tokens, request.reason) == (toy.continuation([stem], 501, [5, 7]), "stop")


def test_a_prompt_of_2048_tokens_is_one_step(start):
    run(engine := start(Gpu()), [[1] * 2048], 1)
    assert engine.counters().steps == 1


@pytest.mark.parametrize("event", [("submit", 0), ("submit", 2), ("result", 0), ("result", 2)])
def test_a_failed_step_ends_its_requests_and_no_others(start, event):
    gpu = Gpu()
    gpu.faults[event] = error = wn.DeviceError("lost")
    engine = start(gpu)
    assert [request.error for request in run(engine, [[1] * 70, [2]], 9)] == [error, error]
    assert engine.counters().held_pages == 0
    assert run(engine, [[1] * 70], 9)[0].tokens == toy.continuation([1] * 70, 79)


def test_a_failure_outside_a_step_reaches_the_caller(start):
    engine = start(gpu := Gpu())
    gpu.free = None
    assert isinstance(run(engine, [[1]], 2)[0].error, TypeError)
    gpu.free = 1 << 40
    assert run(engine, [[1]], 2)[0].reason == "length"


def test_bad_logits_and_bad_callbacks_fail_alone(start, capsys):
    engine = start(Gpu())
    bad, good = run(engine, [[toy.POISON], [1]], 4)
    assert isinstance(bad.error, wn.NumericError)
    assert good.tokens == toy.continuation([1], 5)
    engine.submit([Request([1], 2, Sampling(), frozenset(), lambda request: [][0])])
    assert isinstance(run(engine, [[1]], 4, on_token=lambda token: 1 / 0)[0].error, ZeroDivisionError)
    assert run(engine, [[1]], 4)[0].reason == "length"
    assert "IndexError" in capsys.readouterr().err


def test_the_cache_grows_with_use(start):
    engine = start(gpu := Gpu())
    assert gpu.committed == 0
    for _ in range(3):
        run(engine, [[stem] for stem in range(20)], 2)
        assert gpu.committed == memory._LEAST_GROWTH
    run(engine, [[stem] for stem in range(100)], 2)
    assert 100 * PAGE_BYTES <= gpu.committed == engine.counters().cache_bytes <= 100 * PAGE_BYTES + memory._LEAST_GROWTH


@pytest.mark.parametrize("limit", ["free", "refuses_over"])
def test_a_full_card_drops_no_request(start, limit):
    gpu = Gpu()
    setattr(gpu, limit, {"free": 8, "refuses_over": 4}[limit] * PAGE_BYTES)
    engine, prompts = start(gpu), [[stem] * 60 for stem in range(6)]
    assert [request.tokens for request in run(engine, prompts, 80)] == [toy.continuation(p, 140) for p in prompts]
    assert engine.counters().preemptions
    (request,) = run(engine, [[1] * 300], 1)
    assert isinstance(request.error, wn.OutOfMemoryError)
    assert "300 tokens needs 5,242,880 bytes" in str(request.error)
    assert "room for 256 tokens" in str(request.error)


def test_steps_use_the_callers_choice_of_kernels(start):
    engine = start(gpu := Gpu())
    with wn.use_kernels("portable"):
        run(engine, [[1]], 3)
    assert gpu.kernels == {(False, False)}


def test_closing_cancels_and_waits_for_the_step_in_flight(start):
    engine, begun, done = start(gpu := Gpu()), threading.Event(), []
    engine.submit([Request([1], 4096, Sampling(), frozenset(), done.append, lambda token: begun.set())])
    assert begun.wait(60)
    engine.close()
    assert [request.reason for request in done] == ["cancelled"]
    assert gpu.log[-1] == ("result", engine.counters().steps - 1)
    assert not engine._thread.is_alive()
