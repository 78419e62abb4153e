"""Whatever happens around it, a request gets the tokens that it would get alone and without a cache."""

from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine import toy
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.step import Sampling
from warpnet.engine.pager import Pager
from warpnet.engine.request import Request
from warpnet.engine.scheduler import Rules, Scheduler

NEAR_A_PAGES_END = st.builds(
    lambda page, shift: max(page * PAGE_TOKENS + shift, 1), st.integers(0, 3), st.integers(-4, 2)
)


class Rig:
    """A scheduler whose steps run on the toy device, up to `depth` at a time."""

    def __init__(self, pages=100, step_tokens=512, slots=8, short=10**9, depth=2, most_kept=100):
        self.pages, self.depth, self.step_tokens = pages, depth, step_tokens
        self.offset = lambda length: short if length > short else 0
        rules = Rules(step_tokens, slots, self.offset, MemoryError, FloatingPointError)
        self.scheduler = Scheduler(Pager(lambda count: min(count, pages), most_kept), rules)
        self.device, self.in_flight, self.prompts, self.steps = toy.Device(), deque(), {}, []

    def add(self, prompt, new, end_ids=()):
        request = Request(list(prompt), len(prompt) + new, Sampling(), frozenset(end_ids), print)
        self.prompts[request] = prompt
        self.scheduler.add(request)
        return request

    def advance(self, fail=False):
        scheduler = self.scheduler
        if step := scheduler.plan():
            self.steps.append([(len(entry.ids), entry.ids[0] == -1) for entry in step.entries])
            assert sum(len(entry.ids) for entry in step.entries) <= self.step_tokens
            for entry in step.entries:
                for place in range(entry.length - len(entry.ids), entry.length):
                    page = entry.pages[place // PAGE_TOKENS]
                    assert scheduler.pager._holders[page] == 1
                    assert page not in scheduler.pager._keys
            if fail:
                scheduler.fail(step, OSError())
            else:
                self.in_flight.append((step, self.device.run(step.entries)))
        if len(self.in_flight) >= self.depth or (self.in_flight and not step):
            scheduler.complete(*self.in_flight.popleft())

    def finish(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting or self.in_flight):
                break
            self.advance()
        assert sorted(map(id, self.scheduler.ended)) == sorted(map(id, self.prompts))
        assert self.scheduler.pager.held == 0
        for request, prompt in self.prompts.items():
            self.check(request, prompt)

    def check(self, request, prompt):
        if toy.POISON in prompt:
            assert request.reason in ("error", "cancelled")
            return
        expected = toy.continuation(prompt, request.limit, request.end_ids, self.offset)
        if request.reason in ("stop", "length"):
            assert request.tokens == expected
            assert (request.reason == "stop") == (expected[-1] in request.end_ids)
        else:
            assert request.tokens == expected[: len(request.tokens)]
            assert request.reason == "cancelled" or isinstance(request.error, OSError | MemoryError)
            if isinstance(request.error, MemoryError):
                assert len(request.tokens) > self.pages * PAGE_TOKENS


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 9),
        step_tokens=st.sampled_from([7, 64, 100, 512]),
        slots=st.integers(1, 6),
        short=st.sampled_from([64, 66, 128, 10**9]),
        depth=st.integers(1, 2),
        most_kept=st.integers(0, 3),
    )
    def start(self, **settings):
        self.rig = Rig(**settings)

    @rule(length=NEAR_A_PAGES_END, stem=st.integers(0, 2), new=st.sampled_from([1, 2, 3, 9, 70]), ends=st.booleans())
    def submit(self, length, stem, new, ends):
        self.rig.add([stem] * length, new, [5, 7] if ends else [])

    @precondition(lambda self: self.rig.scheduler.ended)
    @rule(data=st.data(), extra=st.integers(0, 3))
    def follow_up(self, data, extra):
        self.rig.add(data.draw(st.sampled_from(self.rig.scheduler.ended)).tokens + [1] * extra, 5)

    @rule(length=NEAR_A_PAGES_END)
    def submit_poison(self, length):
        self.rig.add([0] * length + [toy.POISON], 3)

    @rule(count=st.integers(1, 12))
    def advance(self, count):
        for _ in range(count):
            self.rig.advance()

    @rule()
    def fail(self):
        self.rig.advance(fail=True)

    @precondition(lambda self: self.rig.prompts)
    @rule(data=st.data())
    def cancel(self, data):
        request, scheduler = data.draw(st.sampled_from(list(self.rig.prompts))), self.rig.scheduler
        reason = request.reason
        scheduler.end(request, "cancelled")
        assert request.reason == (reason or "cancelled")
        assert request not in {*scheduler.running, *scheduler.waiting}

    @invariant()
    def only_running_requests_hold_pages(self):
        scheduler = self.rig.scheduler
        assert scheduler.pager.held == len({page for stay in scheduler.running.values() for page in stay.pages})

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.finish()


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=30)


def test_tokens_are_fed_back_on_the_device_and_no_step_passes_the_limit():
    rig = Rig()
    rig.add([1] * 10, 3)
    rig.finish()
    assert rig.steps == [[(10, False)], [(1, True)], [(1, True)]]


def test_decodes_come_first_and_a_long_prompt_is_chunked():
    rig = Rig(step_tokens=100)
    rig.add([1] * 3, 4)
    rig.add([2] * 250, 1)
    rig.finish()
    assert [[count for count, _ in step] for step in rig.steps] == [[3, 97], [1, 99], [1, 54], [1]]


def test_a_later_turn_reuses_the_prompt_and_the_reply():
    rig = Rig()
    first = rig.add([1] * 100, 40)
    rig.finish()
    second = rig.add([*first.tokens, 2, 3], 1)
    rig.finish()
    assert (first.reused, second.reused, rig.steps[-1]) == (0, 128, [(14, False)])


def test_a_full_cache_preempts_without_thrashing():
    rig = Rig(pages=5)
    requests = [rig.add([stem] * 60, 150) for stem in range(4)]
    rig.finish()
    assert {request.reason for request in requests} == {"length"}
    assert 0 < rig.scheduler.preemptions <= 6


def test_a_reply_may_fill_the_cache_exactly():
    rig = Rig(pages=1)
    fits, overflows = rig.add([1] * 60, 5), rig.add([2] * 60, 6)
    rig.finish()
    assert (fits.reason, overflows.reason, overflows.error.args) == ("length", "error", (65,))


def test_going_long_recomputes_once():
    rig = Rig(short=70)
    rig.add([1] * 69, 5)
    rig.finish()
    assert [step[0][0] for step in rig.steps] == [69, 1, 71, 1, 1]


def test_pages_kept_for_reuse_are_bounded():
    rig = Rig(most_kept=3)
    for stem in range(20):
        rig.add([stem] * 130, 2)
        rig.finish()
    assert rig.scheduler.pager.total == 3 + 3
