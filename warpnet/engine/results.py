"""Hands a step's results to its requests, and ends those that are finished."""

from collections.abc import Callable
from time import perf_counter

from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.sampling import DRAW
from warpnet.engine.program import StepResults
from warpnet.engine.request import Request
from warpnet.engine.running import Running, Step
from warpnet.engine.scheduler import Scheduler


class Collector:
    """Takes the results of a scheduler's steps, in the order planned. `not_finite` makes the error for bad logits."""

    def __init__(self, scheduler: Scheduler, not_finite: Callable[[], Exception]) -> None:
        self._scheduler, self._not_finite = scheduler, not_finite
        self._position_offset = scheduler.rules.position_offset
        self.generated_tokens = self.drafted_tokens = self.accepted_tokens = 0

    def complete(self, step: Step, results: StepResults) -> None:
        """Take what the oldest step in flight has given."""
        tokens = results.tokens.tolist()
        if step.drafts:
            return self._complete_drafts(step, results, tokens)
        row = 0
        for sequence, entry in zip(step.sequences, step.entries, strict=True):
            for target in entry.targets:
                if sequence.live:
                    self._take(sequence, tokens[row], target == DRAW, results, row)
                row += 1

    def fail(self, step: Step, error: BaseException) -> None:
        """End the requests of a step that failed while it ran, and start the others afresh.

        Any sequence may share a page that the step was to fill, so nothing in the cache can be trusted.
        """
        scheduler = self._scheduler
        for sequence in step.sequences:
            if sequence.live:
                scheduler.end(sequence.request, "error", error)
        for sequence in reversed(list(scheduler.running.values())):
            scheduler.requeue(sequence)
        scheduler.cache.clear()

    def _complete_drafts(self, step: Step, results: StepResults, tokens: list[int]) -> None:
        assert results.accepted is not None
        depth = step.drafts
        for index, (sequence, accepted) in enumerate(zip(step.sequences, results.accepted.tolist(), strict=False)):
            if not sequence.live:
                continue
            sequence.length -= depth - accepted
            sequence.drafts -= depth
            sequence.acceptance.note(depth, accepted)
            request, first = sequence.request, index * (depth + 1)
            request.drafted += depth
            self.drafted_tokens += depth
            for row in range(first, first + accepted + 1):
                if not sequence.live:
                    break
                is_draft = row < first + accepted
                request.accepted += is_draft
                self.accepted_tokens += is_draft
                self._take(sequence, tokens[row], True, results, row)

    def _take(self, sequence: Running, token: int, drawn: bool, results: StepResults, row: int) -> None:
        request, scheduler = sequence.request, self._scheduler
        tokens = request.tokens
        if token < 0:
            sequence.pages.forget()
            return scheduler.end(request, "error", self._not_finite())
        if request.score_from is not None:
            _note_scores(request, results, row)
            if not drawn:
                if request.score_from + len(request.logprobs) == request.limit:
                    scheduler.end(request, "length")
                return
        if not len(tokens) % PAGE_TOKENS:
            sequence.pages.publish(tokens, len(tokens))
        tokens.append(token)
        self.generated_tokens += 1
        if not request.first_token_at:
            request.first_token_at = perf_counter()
        try:
            if token in request.end_ids:
                return scheduler.end(request, "stop")
            if request.constraint is not None:
                request.constraint.advance(token)
            if request.on_token is not None and request.on_token(token):
                scheduler.end(request, "stop")
            elif len(tokens) == request.limit:
                scheduler.end(request, "length")
            elif self._position_offset(len(tokens)) != sequence.offset:  # its keys have to be computed again
                scheduler.requeue(sequence)
        except Exception as error:
            scheduler.end(request, "error", error)


def _note_scores(request: Request, results: StepResults, row: int) -> None:
    assert results.logprobs is not None and results.top_ids is not None and results.top_logprobs is not None
    count = request.sampling.top_logprobs or 0
    request.logprobs.append(results.logprobs.item(row))
    ids, values = (
        (results.top_ids[row, :count].tolist(), results.top_logprobs[row, :count].tolist()) if count else ((), ())
    )
    request.top_logprobs.append(dict(zip(ids, values, strict=True)))
