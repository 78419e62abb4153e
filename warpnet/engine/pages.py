"""The pages of one running sequence, in each group of the cache."""

import os
from array import array
from collections.abc import Sequence
from hashlib import sha256

from warpnet.core.paging import PAGE_TOKENS, pages_for
from warpnet.engine.pager import Pager
from warpnet.engine.slots import SequenceSlots

_NO_PAGE = array("i", [-1])


class SequencePages:
    """`tables` has the pages of each group, with -1 for those that a window has left behind or not yet reached.

    A full page is known by a key that stands for all the tokens up to its end, and for the offset of their positions.
    A `private` sequence's pages depend on more than that, such as audio, so no other finds them.
    With recurrent layers, `pagers` ends in that of their slots.
    """

    def __init__(
        self, pagers: Sequence[Pager], windows: Sequence[int | None], offset: int, *, private: bool = False
    ) -> None:
        self._pagers, self._windows = pagers[: len(windows)], windows
        self._seed = os.urandom(32) if private else offset.to_bytes(32, "little")
        self.tables = tuple(array("i") for _ in windows)
        self._spans = [range(0) for _ in windows]  # the numbers of the pages that it holds in each group
        self._keys: list[bytes] = []
        self.slots = SequenceSlots(pagers[-1], self._keys) if len(pagers) > len(windows) else None
        self.published = 0
        """Its leading pages that others can find, or could."""
        self.room = 0
        """The places up to here have pages in every group."""

    def open(self, tokens: Sequence[int], most_reused: int, length: int) -> int | None:
        """Share the pages that hold a prefix of `tokens`, and take more for `length` places or for one window.

        Returns the tokens in that prefix, at most `most_reused`; or None, holding nothing, if there are too few pages.
        """
        keys = self._keys_up_to(tokens, most_reused // PAGE_TOKENS)
        count = known = len(self._pagers[0].find(keys))
        for group in range(1, len(self._pagers)):
            count = self._usable(group, keys, count)
        if self.slots:
            count = self.slots.usable(count)
        spans = [range(self._first_seen(group, count * PAGE_TOKENS), count) for group in range(len(self._pagers))]
        shared = [pager.find(keys[span.start : count]) for pager, span in zip(self._pagers, spans, strict=True)]
        if any(len(pages) < len(span) for pages, span in zip(shared, spans, strict=True)):
            return self.open(tokens, 0, length)  # a later group shortened the prefix to one that an earlier lacks
        taken: list[list[int]] = []
        for pager, window, found in zip(self._pagers, self._windows, shared, strict=True):
            stop = pages_for(min(length, max(count * PAGE_TOKENS + 1, window or length)))
            if (pages := pager.take(stop - count, found)) is None:
                break
            taken.append(pages)
        paged = len(taken) == len(self._pagers)
        if not paged or (self.slots and not self.slots.open(count, known, len(tokens))):
            for pager, held in zip(self._pagers, taken, strict=False):
                pager.release(held)
            return self.open(tokens, 0, length) if paged and count else None  # the snapshot may be in the only slot
        self._spans = [range(span.start, span.start + len(pages)) for span, pages in zip(spans, taken, strict=True)]
        for table, span, pages in zip(self.tables, self._spans, taken, strict=True):
            table.extend(_NO_PAGE * len(taken[0]))
            table[span.start : span.stop] = array("i", pages)
        self.published = count
        self.room = min(span.stop for span in self._spans) * PAGE_TOKENS
        return count * PAGE_TOKENS

    def cover(self, first_query: int, length: int) -> bool:
        """Have pages for `length` places, less those that no query from `first_query` on sees; or return False."""
        count = pages_for(length)
        for group, (pager, table) in enumerate(zip(self._pagers, self.tables, strict=True)):
            span = self._spans[group]
            table.extend(_NO_PAGE * (len(self.tables[0]) - len(table)))
            if (first := self._first_seen(group, first_query)) > span.start:
                pager.release(table[span.start : first], keep=False)
                table[span.start : first] = _NO_PAGE * (first - span.start)
                span = self._spans[group] = range(first, span.stop)
            if count > span.stop:
                if (pages := pager.take(count - span.stop)) is None:
                    for other in self.tables:
                        other.extend(_NO_PAGE * (len(self.tables[0]) - len(other)))
                    return False
                table[span.stop : count] = array("i", pages)
                self._spans[group] = range(span.start, count)
        self.room = min(span.stop for span in self._spans) * PAGE_TOKENS
        return True

    def publish(self, tokens: Sequence[int], filled: int) -> None:
        """Let others find the pages that lie wholly within the first `filled` places."""
        keys = self._keys_up_to(tokens, filled // PAGE_TOKENS)
        for number in range(self.published, len(keys)):
            for pager, table in zip(self._pagers, self.tables, strict=True):
                if table[number] >= 0:
                    pager.publish(table[number], keys[number])
        self.published = max(self.published, len(keys))

    def forget(self, first_place: int = 0) -> None:
        """Stop its pages from being found, from the one that has this place on."""
        for pager, table, span in zip(self._pagers, self.tables, self._spans, strict=True):
            pager.forget(table[max(span.start, first_place // PAGE_TOKENS) : span.stop])
        if self.slots:
            self.slots.forget(first_place)

    def release(self) -> None:
        """Let go of every page."""
        for pager, table, span in zip(self._pagers, self.tables, self._spans, strict=True):
            pager.release(table[span.start : span.stop])
        if self.slots:
            self.slots.release()

    def _first_seen(self, group: int, place: int) -> int:
        """The number of the first page that a query at this place sees."""
        window = self._windows[group]
        return 0 if window is None else max(place - window + 1, 0) // PAGE_TOKENS

    def _usable(self, group: int, keys: Sequence[bytes], most: int) -> int:
        """The longest prefix, of up to `most` pages, whose end this group has a whole window of."""
        best, run_start = 0, 0
        for number in range(most):
            if not self._pagers[group].knows(keys[number]):
                run_start = number + 1
            elif self._first_seen(group, (number + 1) * PAGE_TOKENS) >= run_start:
                best = number + 1
        return best

    def _keys_up_to(self, tokens: Sequence[int], count: int) -> list[bytes]:
        keys = self._keys
        for start in range(len(keys) * PAGE_TOKENS, count * PAGE_TOKENS, PAGE_TOKENS):
            page = array("i", tokens[start : start + PAGE_TOKENS]).tobytes()
            keys.append(sha256((keys[-1] if keys else self._seed) + page).digest())
        return keys[:count]
