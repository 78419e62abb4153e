"""An engine on the toy device that takes a step only when it is told to, and checks what its requests got."""

from dataclasses import replace

import warpnet as wn
from tests.engine import toy
from warpnet.backends import get_backend
from warpnet.core.paging import pages_for
from warpnet.engine import Engine


def change_traits(monkeypatch, device, **traits):
    """For the engines that start from now on, on a real device."""
    backend = get_backend(device)
    monkeypatch.setattr(type(backend), "traits", replace(backend.traits, **traits))


class _Stepped(Engine):
    def _serve(self):
        pass


class Rig:
    def __init__(self, pages=1000, speculation=None, most_kept=100, most_bytes=None, **settings):
        self.pages, self.gpu = pages, toy.Gpu(pages * toy.PAGE_BYTES, **settings)
        self.engine = self.gpu.engine(speculation, most_bytes, _Stepped)
        self.scheduler, self.cache, self.steps, self.prompts = (
            self.engine._scheduler,
            self.gpu.cache,
            self.gpu.steps,
            {},
        )
        for pager in self.cache.pagers:
            pager._most_kept = most_kept

    def add(self, prompt, new, **options):
        return self.add_batch([prompt], new, **options)[0]

    def add_batch(self, prompts, new, constrained=False, **options):
        """As one caller."""
        requests = [
            toy.request(p, new, constraint=toy.OtherParity() if constrained else None, **options) for p in prompts
        ]
        self.prompts.update(zip(requests, prompts, strict=True))
        self.scheduler.add(requests)
        return requests

    def fail_next(self, event):
        self.gpu.faults[event, len(self.gpu.graphs)] = OSError(event)

    def advance(self, count=1):
        for _ in range(count):
            self.engine._advance()

    def steps_until(self, condition):
        before = len(self.gpu.graphs)
        for _ in range(5000):
            if condition():
                return len(self.gpu.graphs) - before
            self.advance()
        raise AssertionError("the engine is stuck")

    def finish(self):
        self.steps_until(lambda: not (self.scheduler.callers or self.engine._in_flight))
        assert sorted(map(id, self.scheduler.ended)) == sorted(map(id, self.prompts))
        assert not any(pager.held for pager in self.cache.pagers)
        assert not (self.scheduler.running or self.scheduler.waiting or self.scheduler._blocked)
        rules = self.scheduler.rules
        assert all(len(step) <= rules.sequences for step in self.steps)
        assert all(sum(count or 1 for count in step) <= rules.step_tokens for step in self.steps)
        for request, prompt in self.prompts.items():
            self._check(request, prompt)

    def _check(self, request, prompt):
        error, tokens, offset = request.error, request.tokens, self.gpu.position_offset
        if not isinstance(error, OSError | wn.OutOfMemoryError | wn.NumericError | None):
            raise error
        if toy.POISON in prompt:
            assert request.reason in ("error", "cancelled")
            return
        assert not isinstance(error, wn.NumericError)
        finished = request.reason in ("stop", "length")
        limit = request.limit if finished else len(tokens)
        assert tokens == toy.continuation(
            prompt, limit, request.end_ids, offset, request.constraint and toy.OtherParity()
        )
        if finished:
            assert (request.reason == "stop") == (len(tokens) > len(prompt) and tokens[-1] in request.end_ids)
        if request.score_from is not None:
            expected = [
                toy.logprob(toy.digests(tokens[:place], offset(max(place, len(prompt))))[-1], tokens[place])
                for place in range(request.score_from, len(tokens))
            ]
            assert request.logprobs == (expected if finished else expected[: len(request.logprobs)])
        if isinstance(error, wn.OutOfMemoryError) and not self.gpu.token_bytes:
            whole = pages_for(len(tokens) + 1)
            pages = sum(min(whole, pages_for(w - 1) + 1) if w else whole for w in self.gpu.windows)
            assert pages + self.gpu.recurrent > self.pages
