"""The pager against a plain record of who holds what."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from warpnet.engine.pager import Pager

KEYS = st.sampled_from([bytes([letter]) for letter in b"abcdef"])


class Pages(RuleBasedStateMachine):
    @initialize(capacity=st.integers(1, 12), most_kept=st.integers(0, 4), spare=st.integers(0, 2))
    def start(self, capacity, most_kept, spare):
        self.capacity, self.most_kept, self.total = capacity, most_kept, 0
        self.holdings, self.contents = [], {}

        def grow(least, wanted):
            if least <= capacity:
                self.total = min(wanted + spare, capacity)
            return self.total

        self.pager = Pager(grow, most_kept)

    def held(self):
        return {page for pages in self.holdings for page in pages}

    @rule(count=st.integers(0, 5), keys=st.lists(KEYS, max_size=3, unique=True))
    def take(self, count, keys):
        shared, held, total = self.pager.find(keys), self.held(), self.total
        assert [self.contents[page] for page in shared] == keys[: len(shared)]
        free, spare = total - len(held) - self.pager.kept, self.pager.kept - len(set(shared) - held)
        pages = self.pager.take(count, shared)
        assert (pages is None) == (len(held | set(shared)) + count > self.capacity)
        if pages is None or count <= free + max(spare - self.most_kept, 0):
            assert self.total == total
        if pages is not None:
            blank = pages[len(shared) :]
            assert pages[: len(shared)] == shared
            assert len(set(blank) - held - set(shared)) == count
            self.contents |= dict.fromkeys(blank)
            self.holdings.append(pages)

    @precondition(lambda self: any(self.contents[page] is None for page in self.held()))
    @rule(data=st.data(), key=KEYS)
    def publish(self, data, key):
        page = data.draw(st.sampled_from(sorted(page for page in self.held() if self.contents[page] is None)))
        self.contents[page] = key
        self.pager.publish(page, key)
        assert self.pager.find([key])

    @rule(key=KEYS)
    def forget(self, key):
        self.pager.forget(self.pager.find([key]))
        assert not self.pager.find([key])

    @precondition(lambda self: self.holdings)
    @rule(data=st.data(), keep=st.booleans())
    def release(self, data, keep):
        kept = self.pager.kept
        self.pager.release(self.holdings.pop(data.draw(st.integers(0, len(self.holdings) - 1))), keep=keep)
        assert keep or self.pager.kept == kept

    @invariant()
    def pages_are_conserved(self):
        pager = self.pager
        assert sorted([*self.held(), *pager._free, *pager._kept]) == list(range(self.total))
        assert (pager.held, pager.total) == (len(self.held()), self.total)
        holders = Counter(page for pages in self.holdings for page in pages)
        assert pager._holders == [holders[page] for page in range(self.total)]


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=4 * settings().max_examples)


def test_the_end_of_the_oldest_sequence_is_reused_first():
    pager = Pager(lambda least, wanted: 4, most_kept=0)
    for name in (b"a", b"b"):
        pages = pager.take(2)
        for page, key in zip(pages, (name, name * 2), strict=True):
            pager.publish(page, key)
        pager.release(pages)
    pager.take(1)
    assert (len(pager.find([b"a", b"aa"])), len(pager.find([b"b", b"bb"]))) == (1, 2)
