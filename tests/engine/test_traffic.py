"""Whatever happens around it, a request gets the tokens that it would get alone and without a cache."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine import toy
from tests.engine.rig import Rig
from warpnet.core.kernels import KernelChoice
from warpnet.core.paging import PAGE_TOKENS
from warpnet.engine import Speculation

NEAR_A_PAGES_END = st.builds(
    lambda page, shift: max(page * PAGE_TOKENS + shift, 1), st.integers(0, 4), st.integers(-4, 2)
)
PROMPTS = st.builds(lambda stem, length: [stem] * length, st.integers(0, 1), NEAR_A_PAGES_END)
KERNELS = st.sampled_from([KernelChoice(), KernelChoice(), KernelChoice(False, False)])


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 16),
        windows=st.sampled_from([(None,), (70,), (None, 3), (None, 65), (64, 130), (None, 129, 20)]),
        step_tokens=st.sampled_from([17, 64, 100, 512]),
        shared_step_tokens=st.sampled_from([9, 48, 512]),
        step_sequences=st.sampled_from([1, 2, 3, 6, 16]),
        short=st.sampled_from([toy.CONTEXT, 64, 66, 128]),
        speculation=st.sampled_from([None, Speculation(), *(Speculation(None, depth) for depth in (1, 2, 7))]),
        runs_ahead=st.sampled_from([True, True, False]),
        recurrent=st.booleans(),
        most_kept=st.integers(0, 3),
        cache_growth_bytes=st.sampled_from([0, 4 * toy.PAGE_BYTES]),
    )
    def start(self, **settings):
        self.rig = Rig(**settings)

    @rule(
        prompts=st.lists(PROMPTS, min_size=1, max_size=4),
        new=st.sampled_from([1, 2, 3, 9, 70]),
        end_ids=st.sampled_from([(), (5, 7)]),
        kernels=KERNELS,
        constrained=st.sampled_from([False, False, True]),
    )
    def submit(self, prompts, new, **options):
        self.rig.add_batch(prompts, new, **options)

    @rule(prompt=PROMPTS, last=st.sampled_from([0, 1, 5, 70]), new=st.sampled_from([0, 1, 9]))
    def score(self, prompt, last, new):
        self.rig.add(prompt, new, score_from=max(len(prompt) - last, 1))

    @precondition(lambda self: self.rig.prompts)
    @rule(data=st.data(), extra=st.integers(0, 3))
    def follow_up(self, data, extra):
        self.rig.add(data.draw(st.sampled_from(list(self.rig.prompts))).tokens + [1] * extra, 5)

    @rule(length=NEAR_A_PAGES_END)
    def submit_poison(self, length):
        self.rig.add([0] * length + [toy.POISON], 3)

    @rule(count=st.sampled_from([1, 2, 3, 5, 12, 40]))
    def advance(self, count):
        self.rig.advance(count)

    @rule(event=st.sampled_from(["start", "resume", "result"]))
    def fail(self, event):
        self.rig.fail_next(event)
        self.rig.advance()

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
        running = self.rig.scheduler.running.values()
        for group, pager in enumerate(self.rig.cache.pagers[: len(self.rig.cache.layout.windows)]):
            assert pager.held == len({page for sequence in running for page in sequence.pages.tables[group]} - {-1})
        if self.rig.gpu.recurrent:
            assert self.rig.cache.pagers[-1].held == len(
                {slot for each in running for slot in each.pages.slots.next[:2]}
            )

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.finish()


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=4 * settings().max_examples, stateful_step_count=30)
