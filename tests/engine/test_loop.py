"""The loop in its own thread, as it runs on a GPU, on the toy device."""

import threading
import time
from queue import SimpleQueue

import pytest

import warpnet as wn
from tests.engine import toy
from tests.engine.toy import PAGE_BYTES, Gpu
from warpnet.core.kernels import KernelChoice


@pytest.fixture
def start():
    engines = []
    yield lambda gpu: engines.append(gpu.engine()) or engines[-1]
    for engine in engines:
        engine.close()


def run(engine, prompts, new, end_ids=(), **options):
    done = SimpleQueue()
    requests = [toy.request(prompt, new, done.put, end_ids, **options) for prompt in prompts]
    engine.submit(requests)
    assert {done.get(timeout=60) for _ in requests} == set(requests)
    return requests


def test_the_next_step_starts_before_the_last_is_collected(start):
    (request,) = run(start(gpu := Gpu()), [[1, 2]], 3)
    assert request.tokens == toy.continuation([1, 2], 5)
    assert gpu.log == [("start", 0), ("start", 1), ("result", 0), ("start", 2), ("result", 1), ("result", 2)]


def test_the_cpu_does_not_run_ahead(start):
    cpu = Gpu(runs_ahead=False)
    run(start(cpu), [[1, 2]], 2)
    assert cpu.log == [("start", 0), ("result", 0), ("start", 1), ("result", 1)]


def test_what_ran_past_a_stop_is_discarded(start):
    engine = start(Gpu())
    for stem in range(10):
        (request,) = run(engine, [[stem]], 500, [5, 7])
        assert (request.tokens, request.reason) == (toy.continuation([stem], 501, [5, 7]), "stop")


def test_a_prompt_of_2048_tokens_is_one_step(start):
    run(engine := start(Gpu()), [[1] * 2048], 1)
    assert engine.counters().steps == 1


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize(("event", "victims"), [("start", 1), ("resume", 2), ("result", 2)])
def test_a_failed_step_ends_its_requests_and_no_others(start, event, number, victims):
    gpu, done = Gpu(step_sequences=2), SimpleQueue()
    gpu.faults[event, number] = error = wn.DeviceError("lost")
    engine, prompts = start(gpu), [[1] * 70, [2], [1] * 71]
    requests = [toy.request(prompt, 9, done.put, constraint=toy.OtherParity()) for prompt in prompts]
    engine.submit(requests)
    assert {done.get(timeout=60) for _ in requests} == set(requests)
    assert [request.error for request in requests[:2]].count(error) == victims
    assert requests[2].tokens == toy.continuation(prompts[2], 80, constraint=toy.OtherParity())
    assert engine.counters().held_pages == 0
    assert run(engine, [[1] * 70], 9)[0].tokens == toy.continuation([1] * 70, 79)


def test_a_step_that_fails_while_it_is_planned_leaves_no_page_to_be_found(start):
    engine, answers = start(gpu := Gpu()), [1 << 40] * 2  # enough to admit the first prompt
    gpu.committable_bytes = answers.pop
    assert [type(request.error) for request in run(engine, [[1] * 130, [2] * 130], 2)] == [IndexError] * 2
    assert engine.counters().prompt_tokens == 130
    del gpu.committable_bytes
    assert run(engine, [[1] * 130], 2)[0].tokens == toy.continuation([1] * 130, 132)


@pytest.mark.parametrize("method", ["fill_mask", "advance"])
def test_a_bad_constraint_fails_alone(start, method):
    engine, done, constraint = start(Gpu()), SimpleQueue(), toy.OtherParity()
    setattr(constraint, method, lambda _: 1 / 0)
    bad, good = toy.request([1], 5, done.put, constraint=constraint), toy.request([2], 5, done.put)
    engine.submit([bad, good])
    assert [done.get(timeout=60), done.get(timeout=60)] == [bad, good]
    assert isinstance(bad.error, ZeroDivisionError)
    assert good.tokens == toy.continuation([2], 6)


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
    engine.submit([toy.request([1], 1, lambda request: [][0])])
    assert isinstance(run(engine, [[1]], 4, on_token=lambda token: 1 / 0)[0].error, ZeroDivisionError)
    assert run(engine, [[1]], 4)[0].reason == "length"
    assert "IndexError" in capsys.readouterr().err


def test_the_cache_grows_with_use(start):
    growth = 64 * PAGE_BYTES
    engine = start(gpu := Gpu(cache_growth_bytes=growth))
    assert gpu.committed == 0
    for _ in range(3):
        run(engine, [[stem] for stem in range(20)], 2)
        assert gpu.committed == growth
    run(engine, [[stem % 23] for stem in range(100)], 2)
    assert 100 * PAGE_BYTES <= gpu.committed == engine.counters().cache_bytes <= 100 * PAGE_BYTES + growth


def test_memory_goes_back_when_idle_and_only_if_asked(start):
    engine = start(gpu := Gpu(token_bytes=8))
    run(engine, [[1] * 130], 2)
    time.sleep(0.05)
    assert gpu.committed and gpu.scratch_bytes
    engine.release_when_idle(0.01)
    for _ in range(2):
        deadline = time.monotonic() + 60
        while gpu.scratch_bytes and time.monotonic() < deadline:
            time.sleep(0.005)
        assert gpu.committed == gpu.scratch_bytes == engine.counters().cache_bytes == 0
        (request,) = run(engine, [[1] * 130], 50, on_token=lambda token: time.sleep(0.001))
        assert (request.tokens, request.reused) == (toy.continuation([1] * 130, 180), 0)


@pytest.mark.parametrize("limit", ["free", "refuses_over"])
def test_a_full_card_drops_no_request(start, limit):
    gpu = Gpu()
    setattr(gpu, limit, 4 * PAGE_BYTES)
    engine, prompts = start(gpu), [[stem] * 60 for stem in range(6)]
    assert [request.tokens for request in run(engine, prompts, 80)] == [toy.continuation(p, 140) for p in prompts]
    assert engine.counters().preemptions
    (request,) = run(engine, [[1] * 300], 1)
    assert isinstance(request.error, wn.OutOfMemoryError)
    assert "300 tokens needs 5,242,880 bytes" in str(request.error)
    assert {"free": "room for 256 tokens", "refuses_over": "refused them"}[limit] in str(request.error)


def test_steps_use_the_callers_choice_of_kernels(start):
    engine = start(gpu := Gpu())
    with wn.use_kernels("portable"):
        run(engine, [[1]], 3)
    assert {kernels for _, kernels in gpu.graphs} == {KernelChoice(False, False)}


def test_a_finaliser_on_the_compilers_thread_does_not_wait_for_itself(start, monkeypatch):
    engine = start(Gpu())
    monkeypatch.setattr("warpnet.engine.loop._CLOSING_SECONDS", 60)
    compiler = engine._graphs._thread = threading.Thread(target=engine.close, daemon=True)
    compiler.start()
    engine._thread.join(30)
    assert not engine._thread.is_alive()


def test_closing_cancels_and_waits_for_the_step_in_flight(start):
    engine, begun, done = start(gpu := Gpu()), threading.Event(), []
    engine.submit([toy.request([1], 16000, done.append, on_token=lambda token: begun.set())])
    assert begun.wait(60)
    engine.close()
    assert [request.reason for request in done] == ["cancelled"]
    assert gpu.log[-1] == ("result", engine.counters().steps - 1)
    assert not engine._thread.is_alive()
