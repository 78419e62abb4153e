"""Decides what each step computes. It touches no device, and belongs to one thread.

Steps run in the order planned, and one may be planned before the last has completed. A page or slot can therefore be
given out again at once: whatever a step in flight still writes there, its new holder writes afterwards.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from time import perf_counter
from typing import NamedTuple

from warpnet.core.paging import PAGE_TOKENS, pages_for
from warpnet.core.step import Entry
from warpnet.engine.pager import Pager
from warpnet.engine.request import Request


class Rules(NamedTuple):
    """What a scheduler must know of its model and device."""

    step_tokens: int
    """The most tokens in a step, which is more than `slots`."""
    slots: int
    """The most sequences that run at once."""
    position_offset: Callable[[int], int]
    no_room: Callable[[int], Exception]
    """The error for a sequence of this length that does not fit even alone."""
    not_finite: Callable[[], Exception]


@dataclass(eq=False, slots=True)
class _Stay:
    """One spell of a request in the cache. What a step gives after it has ended is discarded."""

    request: Request
    slot: int
    pages: "array[int]"
    offset: int
    keys: list[bytes]
    """Of the leading pages that are computed and full."""
    planned: int
    """The places that steps so far fill."""
    length: int
    """The request's tokens, with those that steps in flight will sample."""
    live: bool = True


class Step(NamedTuple):
    """A plan. Pack its entries before planning the next."""

    entries: list[Entry]
    stays: list[_Stay]


def _page_keys(tokens: list[int], offset: int, known: Sequence[bytes], stop: int) -> Iterator[bytes]:
    """The keys of the pages after the `known` ones, up to page `stop`. Each stands for all the tokens up to its end."""
    key = known[-1] if known else offset.to_bytes(32, "little")
    for start in range(len(known) * PAGE_TOKENS, stop * PAGE_TOKENS, PAGE_TOKENS):
        key = sha256(key + array("i", tokens[start : start + PAGE_TOKENS]).tobytes()).digest()
        yield key


class Scheduler:
    """First come, first served. When pages run out, the sequence that was admitted last goes back to the queue."""

    def __init__(self, pager: Pager, rules: Rules) -> None:
        self.pager, self._rules = pager, rules
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, _Stay] = {}
        self.ended: list[Request] = []
        """For the owner to announce and clear."""
        self._free_slots = list(reversed(range(rules.slots)))
        self._blocked: tuple[Request, int] | None = None  # who did not fit, and how many pages were held then
        self.prompt_tokens = self.reused_tokens = self.generated_tokens = self.preemptions = 0

    def add(self, request: Request) -> None:
        """Queue a request."""
        self.waiting[request] = None

    def end(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        """End a request and free its pages, unless it has ended already."""
        if request in self.running:
            self._evict(self.running[request])
        elif request in self.waiting:
            del self.waiting[request]
        else:
            return
        request.reason, request.error, self._blocked = reason, error, None
        self.ended.append(request)

    def plan(self) -> Step | None:
        """The next step: a token for each sequence that is decoding, then as much of the prompts as fits."""
        step, reading = Step([], []), []
        entries, stays = step
        position_offset = self._rules.position_offset
        for stay in list(self.running.values()):
            length, request = stay.length, stay.request
            if not stay.live or length == request.limit:
                continue
            tokens = request.tokens
            if stay.planned < length - 1:
                reading.append(stay)
            elif position_offset(length) != stay.offset:
                if len(tokens) == length:  # else its last token is still to come, and must not be lost
                    self._requeue(stay)
            elif length <= len(stay.pages) * PAGE_TOKENS or self._extend(stay):
                ids = [tokens[-1] if len(tokens) == length else -1]
                entries.append(Entry(ids, length, stay.pages, stay.slot, request.sampling, stay.offset))
                stays.append(stay)
                stay.planned, stay.length = length, length + 1
        if reading or self.waiting:
            self._plan_prompts(step, reading)
        return step if entries else None

    def complete(self, step: Step, sampled: Iterable[int]) -> None:
        """Take the tokens that the oldest step in flight has sampled."""
        for stay, entry, token in zip(step.stays, step.entries, sampled, strict=True):
            if not stay.live:
                continue
            request = stay.request
            if token < 0:
                self.pager.forget(stay.pages)
                self.end(request, "error", self._rules.not_finite())
                continue
            if entry.length >= (len(stay.keys) + 1) * PAGE_TOKENS:
                self._publish(stay, entry.length // PAGE_TOKENS)
            if entry.slot < 0:
                continue
            request.tokens.append(token)
            self.generated_tokens += 1
            if not request.first_token_at:
                request.first_token_at = perf_counter()
            try:
                if token in request.end_ids or (request.on_token is not None and request.on_token(token)):
                    self.end(request, "stop")
                elif len(request.tokens) == request.limit:
                    self.end(request, "length")
            except Exception as error:
                self.end(request, "error", error)

    def fail(self, step: Step, error: BaseException) -> None:
        """End the requests of a step that did not run. It has published no page, so the rest are unharmed."""
        for stay in step.stays:
            if stay.live:
                self.end(stay.request, "error", error)

    def _plan_prompts(self, step: Step, reading: list[_Stay]) -> None:
        room, begun = self._rules.step_tokens - len(step.entries), (stay for stay in reading if stay.live)
        while room and (stay := next(begun, None) or self._admit()):
            request, start = stay.request, stay.planned
            stop = stay.planned = min(stay.length, start + room)
            slot = stay.slot if stop == stay.length else -1
            step.entries.append(
                Entry(request.tokens[start:stop], stop, stay.pages, slot, request.sampling, stay.offset)
            )
            step.stays.append(stay)
            stay.length += slot >= 0
            room -= stop - start

    def _admit(self) -> _Stay | None:
        """Start the first request in the queue, with pages for all of its tokens so far."""
        while self.waiting and self._free_slots:
            request = next(iter(self.waiting))
            if self._blocked and self._blocked[0] is request and self.pager.held >= self._blocked[1]:
                return None  # looking its prompt up again at every step would slow the others
            length = len(request.tokens)
            offset = self._rules.position_offset(length)
            keys = list(_page_keys(request.tokens, offset, (), (length - 1) // PAGE_TOKENS))
            shared = self.pager.find(keys)
            pages = self.pager.take(pages_for(length) - len(shared), shared)
            if pages is not None:
                reused, slot = len(shared) * PAGE_TOKENS, self._free_slots.pop()
                if request.reused is None:
                    request.reused = reused
                    self.prompt_tokens += length
                    self.reused_tokens += reused
                stay = _Stay(request, slot, array("i", pages), offset, keys[: len(shared)], reused, length)
                self.running[request], self._blocked = stay, None
                del self.waiting[request]
                return stay
            if self.running:
                self._blocked = request, self.pager.held
                return None
            self.end(request, "error", self._rules.no_room(length))
        return None

    def _extend(self, stay: _Stay) -> bool:
        """Give `stay` one more page, at the cost of sequences admitted later. Without any, it sits this step out."""
        while (pages := self.pager.take(1)) is None:
            victim = next(reversed(self.running.values()))
            if victim is stay:
                if len(self.running) == 1 and len(stay.request.tokens) == stay.length:  # no token in flight may end it
                    self.end(stay.request, "error", self._rules.no_room(stay.length))
                return False
            self._requeue(victim)
            self.preemptions += 1
        stay.pages.extend(pages)
        return True

    def _publish(self, stay: _Stay, full_pages: int) -> None:
        for key in list(_page_keys(stay.request.tokens, stay.offset, stay.keys, full_pages)):
            self.pager.publish(stay.pages[len(stay.keys)], key)
            stay.keys.append(key)

    def _requeue(self, stay: _Stay) -> None:
        self._evict(stay)
        self.waiting[stay.request] = None
        self.waiting.move_to_end(stay.request, last=False)

    def _evict(self, stay: _Stay) -> None:
        stay.live = False
        del self.running[stay.request]
        self.pager.release(stay.pages)
        self._free_slots.append(stay.slot)
