import numpy as np
import pytest

from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.harness.prompts import Prompts
from benchmarks.load import rows, workloads
from benchmarks.load.engine import Reply
from benchmarks.load.workloads import Batch, DecodeStep


class Scripted:
    """An engine on a clock of its own. A prompt takes 100 ms and a step 5 ms, and the first call a second more."""

    def __init__(self, missing=0, cached=0):
        self.now, self.calls, self.requests = 0.0, 0, []
        self.missing, self.cached = missing, cached

    def generate(self, prompts, new_tokens):
        self.now += 0.1 + 0.005 * (new_tokens - 1) + (0 if self.calls else 1)
        self.calls += 1
        return [Reply([7] * (new_tokens - self.missing), self.cached) for _ in prompts]

    def serve(self, requests):
        """Request i waits i ms for its first token, and then takes i µs a token."""
        self.requests = requests
        replies = []
        for index, request in enumerate(requests):
            first = request.due + index / 1e3
            replies.append(Reply([7] * request.new_tokens, 0, first, first + (request.new_tokens - 1) * index / 1e6))
        return replies


@pytest.fixture
def engine(monkeypatch):
    scripted = Scripted()
    monkeypatch.setattr(workloads.time, "perf_counter", lambda: scripted.now)
    return scripted


def test_a_step_leaves_out_the_prompts_and_the_cold_call(engine):
    assert DecodeStep(8).run(engine, Prompts(1000)).seconds == {"step": pytest.approx(0.005)}


def test_a_step_that_is_lost_in_noise_gives_no_figure(monkeypatch):
    monkeypatch.setattr(workloads.time, "perf_counter", lambda: 0.0)
    with pytest.raises(RuntimeError, match="no longer"):
        DecodeStep(8).run(Scripted(), Prompts(1000))


@pytest.mark.parametrize(("reply", "calls", "seconds"), [(1, 3, 0.1), (1001, 1, 6.1)])
def test_a_short_call_is_repeated_and_a_long_one_is_not(engine, reply, calls, seconds):
    assert Batch(2, 10, reply).run(engine, Prompts(1000)).seconds == {"call": pytest.approx(seconds)}
    assert engine.calls == calls


@pytest.mark.parametrize(
    ("fault", "message"), [({"missing": 1}, "3 tokens, not 4"), ({"cached": 16}, "from the cache")]
)
def test_an_engine_that_does_less_work_is_refused(fault, message):
    with pytest.raises(WrongAnswerError, match=message):
        Batch(2, 20, 4).run(Scripted(**fault), Prompts(1000))


def test_arrivals_have_their_rate_and_lengths_and_count_from_when_each_was_due():
    engine = Scripted()
    outcome = rows.GPU_SUITES[0].arrivals.run(engine, Prompts(128_256))
    assert list(outcome.seconds.values()) == pytest.approx([0.4995, 0.98901, 499.5e-6, 989.01e-6])
    gaps = np.diff([request.due for request in engine.requests])
    assert [gaps.mean(), gaps.std()] == pytest.approx([0.01, 0.01], rel=0.1)
    prompts = [len(request.prompt) for request in engine.requests]
    replies = [request.new_tokens for request in engine.requests]
    assert [np.median(prompts), np.median(replies)] == pytest.approx([200, 120], rel=0.1)
    assert (max(prompts), max(replies)) == (3000, 400)
    assert 3000 in [len(prompt) for prompt, _ in outcome.samples]
