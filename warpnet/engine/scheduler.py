"""Decides what each step computes. It touches no device, and belongs to one thread.

Steps run in the order planned, and one may be planned before the last has completed. A page can therefore be given out
again at once: whatever a step in flight still writes there, its new holder writes afterwards. For the same reason a
prompt's pages can be shared as soon as the step that fills them is planned.
"""

from collections.abc import Callable, Iterator, Sequence
from heapq import nsmallest
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from warpnet.core.kernels import KernelChoice
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.sampling import DRAW
from warpnet.engine.cache import Cache
from warpnet.engine.pages import SequencePages
from warpnet.engine.request import Request
from warpnet.engine.running import Caller, Running, Step
from warpnet.engine.speculation import DepthChooser
from warpnet.engine.step import Entry

_FEW = 4  # a caller with fewer running sequences may take the place of one from a caller that has many


class Rules(NamedTuple):
    """What a scheduler must know of its model and device."""

    step_tokens: int
    """The most tokens in a step, which is more than `sequences`."""
    shared_step_tokens: int
    """The most tokens of prompts in a step while there are several callers."""
    sequences: int
    """The most that run at once, and the most rows of a step that get logits."""
    position_offset: Callable[[int], int]
    depths: DepthChooser | None = None
    chunk_tokens: int = 1 << 30
    """The most tokens of one prompt in a step."""


class Scheduler:
    """Decodes go first, and prompts fill the rest of a step. When pages run out, the newest sequence waits again."""

    def __init__(self, cache: Cache, rules: Rules) -> None:
        self.cache, self.rules = cache, rules
        self.running: dict[Request, Running] = {}
        self.waiting: dict[Request, Caller] = {}
        self.callers: dict[Caller, None] = {}
        """Those that have a request, the oldest first."""
        self.ended: list[Request] = []
        """For the owner to announce and clear."""
        self._queued: dict[Caller, None] = {}  # those with one that waits
        self._blocked: dict[Request, int] = {}  # those that did not fit, and how many pages were held then
        self._kernels: list[KernelChoice] = []  # the callers' choices, which take turns
        self.prompt_tokens = self.reused_tokens = self.preemptions = 0

    def add(self, requests: Sequence[Request]) -> None:
        """Queue the requests of one caller."""
        callers: dict[KernelChoice, Caller] = {}
        for request in requests:
            if request.kernels not in callers:
                callers[request.kernels] = Caller(request.kernels)
            caller = self.waiting[request] = callers[request.kernels]
            caller.waiting[request] = self.callers[caller] = self._queued[caller] = None
        self._kernels += [kernels for kernels in callers if kernels not in self._kernels]
        for request in requests:
            if request.limit <= min(len(request.tokens), request.score_from or request.limit):  # it wants nothing
                self.end(request, "length")

    def end(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        """End a request and free its pages, unless it has ended already."""
        if request in self.running:
            caller = self._evict(self.running[request])
        elif request in self.waiting:
            caller = self._dequeue(request)
        else:
            return
        if not (caller.running or caller.waiting):
            del self.callers[caller]
        request.reason, request.error = reason, error
        self.ended.append(request)

    def requeue(self, sequence: Running) -> None:
        """Free a sequence's pages, and put it at the front of its caller's queue."""
        caller = self.waiting[sequence.request] = self._evict(sequence)
        caller.waiting[sequence.request] = self._queued[caller] = None
        caller.waiting.move_to_end(sequence.request, last=False)

    def plan(self) -> Step | None:
        """The next step, if there is anything to do before the one in flight has completed."""
        if not self.callers:
            return None
        if self._queued and len(self.callers) > 1:
            self._make_way()
        step, sequences = Step(self._next_kernels()), list(self.running.values())
        if len(self._kernels) > 1:
            sequences = [sequence for sequence in sequences if sequence.caller.kernels == step.kernels]
        step.drafts = self._depth(sequences)
        reading = self._plan_decodes(step, sequences)
        if step.drafts and not step.entries:  # perhaps only the drafts lack pages
            step.drafts = 0
            self._plan_decodes(step, sequences)
        if (reading or self._queued) and not step.drafts:
            self._plan_chunks(step, [sequence for sequence in reading if sequence.live])
        return step if step.entries else None

    def withdraw(self, step: Step, error: BaseException) -> None:
        """Undo a step that could not be started, and end the request that is likeliest to blame.

        The others will be planned again.
        """
        pairs = list(zip(step.sequences, step.entries, strict=True))
        for sequence, entry in pairs:
            if entry.ids:
                sequence.pages.forget(entry.length - len(entry.ids))
            else:
                sequence.length, sequence.drafts = entry.length, sequence.drafts - step.drafts
        culprit, _ = max(reversed(pairs), key=_suspicion)
        self.end(culprit.request, "error", error)
        # Even a prompt that has no chunk in the step may share pages that the step was to fill.
        chunked = {sequence for sequence, entry in pairs if entry.ids}
        for sequence in reversed(list(self.running.values())):
            if sequence in chunked or (chunked and sequence.unread):
                self.requeue(sequence)

    def _next_kernels(self) -> KernelChoice:
        """A step uses one choice of kernels, so it takes only the callers that made that choice."""
        if len(self._kernels) > 1:
            in_use = {caller.kernels for caller in self.callers}
            self._kernels = [kernels for kernels in (*self._kernels[1:], self._kernels[0]) if kernels in in_use]
        return self._kernels[0]

    def _depth(self, sequences: list[Running]) -> int:
        """Only a step of nothing but decodes has drafts, and only without masks, which are made token by token."""
        depths = self.rules.depths
        if not depths or self.waiting or not depths.may_draft(len(sequences)):
            return 0
        if any(sequence.unread or sequence.request.constraint for sequence in sequences):
            return 0
        return depths.choose([(sequence.acceptance, sequence.request.tokens) for sequence in sequences])

    def _make_way(self) -> None:
        """If a small caller waits for a place or for pages, take one sequence from the largest."""
        smallest, largest = min(self._queued, key=_load), max(self.callers, key=_load)
        stuck = len(self.running) == self.rules.sequences or self._is_blocked(_head(smallest))
        if stuck and smallest.running < _FEW and largest.running > 2 * smallest.running + 1:
            self._preempt(next(each for each in reversed(self.running.values()) if each.caller is largest))

    def _plan_decodes(self, step: Step, sequences: list[Running]) -> list[Running]:
        """Add an entry for each sequence that can decode. Returns those that are still reading their prompts."""
        reading, entries, planned, drafts = [], step.entries, step.sequences, step.drafts
        position_offset = self.rules.position_offset
        for sequence in sequences:
            if sequence.unread:
                reading.append(sequence)
                start = sequence.length - sequence.unread
                if sequence.live and start >= sequence.pages.room:  # while newer decodes can still give way
                    self._cover(step, sequence, start, start + 1)
                continue
            request, length, pages = sequence.request, sequence.length, sequence.pages
            surely = length - sequence.drafts
            if not sequence.live or surely >= request.limit or position_offset(surely) != sequence.offset:
                continue
            if length + drafts < pages.room or self._cover(step, sequence, surely - 1, length + drafts + 1):
                previous = sequence.index if sequence.drafts else -1
                slots = pages.slots.next if pages.slots else None
                sampling, offset, encoded = request.sampling, sequence.offset, request.encoded
                entries.append(Entry(length, pages.tables, sampling, offset, previous, slots=slots, encoded=encoded))
                sequence.length = length + 1 + drafts
                if drafts:
                    sequence.drafts, sequence.index = sequence.drafts + drafts, len(planned)
                planned.append(sequence)
        return reading

    def _plan_chunks(self, step: Step, reading: list[Running]) -> None:
        """With several callers, half the room goes to the shortest prompts, so none waits long behind a large one."""
        room, chunks = self.rules.step_tokens - len(step.entries), _Chunks(self, step)
        if len(self.callers) > 1:
            room = min(room, self.rules.shared_step_tokens)
            share = (room + 1) // 2
            room -= share
            heads = [_head(caller) for caller in self._next_callers(step, self.rules.sequences)]
            for candidate in sorted(chain[Running | Request](reading, heads), key=_tokens_to_read):
                if share and (sequence := candidate if isinstance(candidate, Running) else self._admit(candidate)):
                    share -= chunks.add(sequence, share)
            room += share
        for sequence in chain(reading, list(chunks.indices), self._admissions(step)):
            room -= chunks.add(sequence, room)
            if not (room and chunks.outputs):
                break
        for sequence in chunks.indices:
            if sequence.pages.slots:
                sequence.pages.slots.settle()

    def _next_callers(self, step: Step, most: int) -> list[Caller]:
        """Up to `most` that could each start a sequence: those with the fewest running, and then the oldest."""
        callers = list(self._queued)
        if callers and self._blocked:
            first = min(callers, key=_load)
            if first.running < _FEW and _head(first) in self._blocked:  # or others would take its pages for ever
                callers = [first]
        if len(self._kernels) > 1:
            callers = [caller for caller in callers if caller.kernels == step.kernels]
        return nsmallest(min(most, self.rules.sequences - len(self.running)), callers, key=_load)

    def _admissions(self, step: Step) -> Iterator[Running]:
        while callers := self._next_callers(step, 1):
            request = _head(callers[0])
            if sequence := self._admit(request):
                yield sequence
            elif request in self.waiting:
                return

    def _admit(self, request: Request) -> Running | None:
        """Start a waiting request, with pages for all of its tokens so far."""
        if self._is_blocked(request):  # looking its prompt up again at every step would slow the others
            return None
        cache, length, reused = self.cache, len(request.tokens), None
        offset = self.rules.position_offset(length)
        first_output = length - 1 if request.score_from is None else request.score_from + len(request.logprobs) - 1
        pages = SequencePages(cache.pagers, cache.layout.windows, offset, private=request.encoded >= 0)
        if cache.could_hold(length + 1):
            reused = pages.open(request.tokens, first_output, length + 1)
            if reused is None and self.running:
                self._blocked[request] = self._held()
                return None
            if reused is None and cache.rearrange(length + 1, request.limit + 1):
                reused = pages.open(request.tokens, first_output, length + 1)
        if reused is None:
            self.end(request, "error", cache.no_room(length))
            return None
        if request.reused is None:
            request.reused = reused
            self.prompt_tokens += length
            self.reused_tokens += reused
        caller = self._dequeue(request)
        caller.running += 1
        length -= length == request.limit  # nothing follows the last token of a prompt that is only scored
        sequence = self.running[request] = Running(
            request, caller, pages, offset, length, length - reused, first_output
        )
        return sequence

    def _cover(self, step: Step, sequence: Running, first_query: int, length: int) -> bool:
        """Get `sequence` its pages, at the cost of newer sequences. Without any to take from, it sits this step out."""
        while not sequence.pages.cover(first_query, length):
            if step.drafts:  # which are not worth another sequence's work
                return False
            newest = next(reversed(self.running.values()))
            if newest is not sequence and newest not in step.sequences:
                self._preempt(newest)
                continue
            in_flight = sequence.length > len(sequence.request.tokens)  # whose token may yet end it
            if len(self.running) == 1 and not (in_flight or step.sequences):
                self._start_again(sequence)
            return False
        return True

    def _start_again(self, sequence: Running) -> None:
        """The only sequence lacks pages in one group. Its last hope is the memory that the other groups have taken."""
        request = sequence.request
        self.requeue(sequence)
        if self.cache.rearrange(len(request.tokens) + 1, request.limit + 1):
            self.preemptions += 1
            self._admit(request)
        else:
            self.end(request, "error", self.cache.no_room(len(request.tokens)))

    def _is_blocked(self, request: Request) -> bool:
        """Whether it did not fit, and no pages have come free since."""
        return request in self._blocked and self._held() >= self._blocked[request]

    def _held(self) -> int:
        return sum(pager.held for pager in self.cache.pagers)

    def _preempt(self, sequence: Running) -> None:
        self.requeue(sequence)
        self.preemptions += 1

    def _dequeue(self, request: Request) -> Caller:
        caller = self.waiting.pop(request)
        del caller.waiting[request]
        self._blocked.pop(request, None)
        if not caller.waiting:
            del self._queued[caller]
        return caller

    def _evict(self, sequence: Running) -> Caller:
        sequence.live = False
        del self.running[sequence.request]
        sequence.pages.release()
        sequence.caller.running -= 1
        return sequence.caller


class _Chunks:
    """The chunks of a step as it is planned. One that is added to twice becomes longer."""

    def __init__(self, scheduler: Scheduler, step: Step) -> None:
        self._cover, self._step, self._longest = scheduler._cover, step, scheduler.rules.chunk_tokens
        self.indices: dict[Running, int] = {}
        self.outputs = scheduler.rules.sequences - len(step.entries)
        """How many more rows may get logits."""

    def add(self, sequence: Running, most: int) -> int:
        """Add up to `most` tokens of the sequence's prompt, and return how many."""
        request, step, index = sequence.request, self._step, self.indices.get(sequence)
        start = sequence.length - sequence.unread
        first = start if index is None else start - len(step.entries[index].ids)
        stop = min(
            sequence.length, start + most, first + self._longest, max(start, sequence.first_output) + self.outputs
        )
        if stop <= start or not sequence.live:
            return 0
        if not sequence.pages.cover(first, stop):  # a window's pages are taken chunk by chunk, so a shorter may fit
            stop = min(stop, start + PAGE_TOKENS - start % PAGE_TOKENS)
            if not self._cover(step, sequence, first, stop):
                return 0
        draws = stop == len(request.tokens)
        targets = request.tokens[max(first, sequence.first_output) + 1 : stop + 1] + [DRAW] * draws
        pages, ids = sequence.pages, request.tokens[first:stop]
        pages.publish(request.tokens, stop)
        slots = pages.slots.reach(start, stop) if pages.slots else None
        entry = Entry(stop, pages.tables, request.sampling, sequence.offset, -1, ids, targets, slots, request.encoded)
        if index is None:
            self.indices[sequence] = len(step.entries)
            step.entries.append(entry)
            step.sequences.append(sequence)
        else:
            step.entries[index] = entry
        self.outputs -= max(stop - max(start, sequence.first_output), 0)
        sequence.unread -= stop - start
        if not sequence.unread:
            sequence.length += 1
        return stop - start


_load = attrgetter("running")


def _head(caller: Caller) -> Request:
    return next(iter(caller.waiting))


def _suspicion(pair: tuple[Running, Entry]) -> tuple[bool, int]:
    """A request that no step has run for yet comes first, and then the longest chunk."""
    request, entry = pair[0].request, pair[1]
    return not request.first_token_at and entry.length - len(entry.ids) <= (request.reused or 0), len(entry.ids)


def _tokens_to_read(candidate: Running | Request) -> int:
    return candidate.unread if isinstance(candidate, Running) else len(candidate.tokens)
