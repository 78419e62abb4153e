"""What the steps hold, who waits for whom, and how much memory is taken. `Rig.finish` checks every token."""

from itertools import count

import pytest

import warpnet as wn
from tests.engine.rig import Rig
from tests.engine.toy import PAGE_BYTES
from warpnet.core.kernels import KernelChoice
from warpnet.core.paging import PAGE_TOKENS
from warpnet.engine import Speculation

PORTABLE = KernelChoice(False, False)
LIKE_THE_CPU = {"step_tokens": 512, "shared_step_tokens": 48, "step_sequences": 64}


def distinct(number, length):
    """A prompt that shares no page with another number's."""
    return [number // 23, number % 23] + [1] * (length - 2)


def test_tokens_are_fed_back_on_the_device_and_no_step_passes_the_limit():
    rig = Rig()
    rig.add([1] * 10, 3)
    rig.finish()
    assert rig.steps == [[10], [0], [0]]


def test_decodes_come_first_and_a_long_prompt_is_chunked():
    rig = Rig(step_tokens=100, step_sequences=8)
    rig.add_batch([[1] * 3, [2] * 250], 4)
    rig.finish()
    assert rig.steps[:4] == [[3, 97], [0, 99], [0, 54], [0, 0]]


def test_a_later_turn_reuses_the_prompt_and_the_reply():
    rig = Rig()
    first = rig.add([1] * 100, 40)
    rig.finish()
    second = rig.add([*first.tokens, 2, 3], 1)
    rig.finish()
    assert (first.reused, second.reused, rig.steps[-1]) == (0, 128, [14])


@pytest.mark.parametrize("windows", [(None,), (70,), (None, 70)])
def test_prompts_of_one_step_share_their_prefix(windows):
    rig = Rig(windows=windows)
    requests = rig.add_batch([[1] * 200 + [last] for last in range(3)], 2)
    rig.finish()
    assert ([request.reused for request in requests], rig.steps[0]) == ([0, 192, 192], [201, 9, 9])


def test_a_full_cache_preempts_without_thrashing():
    rig = Rig(pages=5)
    requests = rig.add_batch([[stem] * 60 for stem in range(4)], 150)
    rig.finish()
    assert {request.reason for request in requests} == {"length"}
    assert 0 < rig.scheduler.preemptions <= 6


@pytest.mark.parametrize("speculation", [None, Speculation(None, 7)])
def test_a_reply_may_fill_the_cache_exactly(speculation):
    rig = Rig(pages=1, speculation=speculation)
    fits, overflows = rig.add([1] * 40, 24), rig.add([2] * 40, 25)
    rig.finish()
    assert (fits.reason, overflows.reason, len(overflows.tokens)) == ("length", "error", 64)


def test_going_long_recomputes_once():
    rig = Rig(short=70)
    rig.add([1] * 69, 5)
    rig.finish()
    assert rig.steps == [[69], [0], [71], [0], [0]]


def test_pages_kept_for_reuse_are_bounded():
    rig = Rig(most_kept=3)
    for stem in range(20):
        rig.add([stem] * 130, 2)
        rig.finish()
    assert rig.cache.nbytes == (3 + 3) * PAGE_BYTES


def test_drafts_save_steps_while_two_are_in_flight():
    rig = Rig(speculation=Speculation(None, 3))
    (request, _) = rig.add_batch([[1], [2]], 200)
    rig.finish()
    assert 0 < request.accepted < request.drafted
    assert len(rig.steps) < 100


def test_scoring_goes_on_where_it_was_preempted():
    rig = Rig(step_sequences=8)
    request = rig.add([1] * 200, 3, score_from=1)
    rig.steps_until(lambda: len(request.logprobs) > 130)
    rig.scheduler.requeue(rig.scheduler.running[request])
    before = len(rig.steps)
    rig.finish()
    assert len(request.logprobs) == 202
    assert sum(map(sum, rig.steps[before:])) == 200 - 128


def test_a_request_that_wants_nothing_ends_at_once():
    rig = Rig()
    requests = [rig.add([1], 0, score_from=1), rig.add([1, 2], 0)]
    rig.finish()
    assert ([request.reason for request in requests], rig.steps) == (["length", "length"], [])


@pytest.mark.parametrize("prompt_tokens", [1, 2560])
def test_a_window_frees_the_pages_behind_it(prompt_tokens):
    window, chunk = 256, 128
    rig = Rig(windows=(window,), step_tokens=chunk, step_sequences=8)
    request = rig.add([1] * prompt_tokens, 10 * window + 9 - prompt_tokens)
    rig.finish()
    assert request.reason == "length"
    assert rig.gpu.committed // PAGE_BYTES * PAGE_TOKENS < 2 * window + chunk


@pytest.mark.parametrize("windows", [(None,), (4096,), (None, 4096)])
@pytest.mark.parametrize("busy", [False, True])
def test_a_refusal_keeps_no_memory(windows, busy):
    rig = Rig(pages=40, windows=windows)
    rig.add([2] * 70, 20 if busy else 1)
    rig.advance(5)
    before, request = rig.gpu.committed, rig.add([1] * (40 * PAGE_TOKENS // len(windows)), 1)
    rig.finish()
    assert isinstance(request.error, wn.OutOfMemoryError)
    assert rig.gpu.committed == before


@pytest.mark.parametrize("windows", [(None,), (None, 128)])
@pytest.mark.parametrize("earlier", [[], [[stem] * 130 for stem in range(20)], [[2] * 9000], [[2] * 1000]])
@pytest.mark.parametrize("new", [1, 300])
def test_the_usable_context_does_not_depend_on_earlier_prompts(windows, earlier, new):
    rig = Rig(pages=36, windows=windows, token_bytes=PAGE_BYTES // 256, cache_growth_bytes=4 * PAGE_BYTES)
    rig.add_batch(earlier, 2)
    rig.finish()
    most = (36 - 4 - 3 * (len(windows) - 1)) * PAGE_TOKENS  # less the scratch and the window
    fits = rig.add([1] * (most - new), new)
    rig.finish()
    overflows = rig.add([3] * most, 1)
    rig.finish()
    assert fits.reason == "length"
    assert f"room for {most:,} tokens" in str(overflows.error)


def test_most_bytes_bounds_the_cache_and_the_scratch_together():
    rig = Rig(most_bytes=24 * PAGE_BYTES, token_bytes=PAGE_BYTES // 128, cache_growth_bytes=64 * PAGE_BYTES)
    requests = rig.add_batch([[stem] * 600 for stem in range(8)], 50)
    rig.finish()
    assert {request.reason for request in requests} == {"length"}
    assert rig.gpu.committed + rig.gpu.scratch_bytes == 24 * PAGE_BYTES


def test_only_the_newcomer_suffers_when_a_step_cannot_start():
    rig = Rig(**LIKE_THE_CPU)
    others = [rig.add([1], 200), rig.add([2] * 1000, 2)]
    rig.advance(3)
    newcomer = rig.add([3] * 5, 2)
    rig.fail_next("start")
    rig.finish()
    assert isinstance(newcomer.error, OSError)
    assert [request.reason for request in others] == ["length", "length"]


def test_pages_of_a_step_that_never_started_are_not_read():
    rig = Rig(step_sequences=8)  # the first prompt's scores leave the second no row, though it is admitted
    requests = [rig.add([1] * 70, 0, score_from=62), rig.add([1] * 71, 2, score_from=65)]
    rig.fail_next("start")
    rig.finish()
    assert [request.reason for request in requests] == ["error", "length"]


@pytest.mark.parametrize("one_call", [False, True])
def test_each_request_gets_its_own_kernels(one_call):
    rig = Rig()
    requests = [rig.add([1] * 5, 4), rig.add([2] * 7, 4, kernels=PORTABLE)]
    if one_call:
        rig = Rig()
        rig.prompts = {request: list(request.tokens) for request in requests}
        rig.scheduler.add(requests)
    rig.finish()
    for kernels, prompt_tokens in ((KernelChoice(), 5), (PORTABLE, 7)):
        own = [step for step, graph in zip(rig.steps, rig.gpu.graphs, strict=True) if graph[1] == kernels]
        assert own == [[prompt_tokens], [0], [0], [0]]


@pytest.mark.parametrize("kernels", [KernelChoice(), PORTABLE])
@pytest.mark.parametrize(
    ("prompts", "length", "settings"),
    [
        (512, 4, {}),
        (512, 100, {}),
        (512, 100, {"pages": 40}),
        (512, 100, {"pages": 40, "windows": (256,)}),
        (1, 12_000, {}),
    ],
)
def test_a_small_request_waits_only_a_few_steps(prompts, length, settings, kernels):
    rig = Rig(**LIKE_THE_CPU | settings)
    rig.add_batch([distinct(number, length) for number in range(prompts)], 100)
    rig.advance(10)
    small = rig.add([2] * 20, 1, kernels=kernels)
    assert rig.steps_until(lambda: small.reason) <= 4
    assert small.reason == "length"
    assert max(map(sum, rig.steps[10:-1])) <= 48


@pytest.mark.parametrize(
    "settings",
    [{}, {"pages": 20}, {"pages": 20, "windows": (1024,)}, {"pages": 5, "windows": (70,)}, {"step_sequences": 2}],
)
def test_a_long_prompt_is_not_starved_by_small_ones(settings):
    rig, numbers = Rig(**LIKE_THE_CPU | settings), count()

    def keep_busy():
        while len(rig.scheduler.waiting) < 4:
            rig.add(distinct(number := next(numbers), 8), 5 + number % 7)

    for _ in range(20):
        keep_busy()
        rig.advance()
    long = rig.add([2] * 1000, 1)
    assert rig.steps_until(lambda: keep_busy() or long.reason) < 1000 / 24 + 30
    rig.finish()
    assert long.reason == "length"
