"""A reply while it is being written, and the iterator over one."""

from __future__ import annotations

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from warpnet.engine import Engine, Request
from warpnet.errors import WarpNetError
from warpnet.tasks.generation import Delta, Generation
from warpnet.tasks.text.detokenizer import Detokenizer, IncrementalDetokenizer, StopFilter

if TYPE_CHECKING:
    from typing_extensions import Self

    from warpnet.core.sampling import Sampling
    from warpnet.engine import Constraint
    from warpnet.tasks.generate.generator import Generator
    from warpnet.tasks.structured.reader import Reader


def require_finished(request: Request) -> None:
    """Raise the error of a request that failed or was cancelled."""
    if request.error is not None:
        raise request.error
    if request.reason == "cancelled":
        raise WarpNetError("the reply was cancelled before it was finished")


class Reply:
    """A checked prompt on its way through the engine.

    The callbacks run in the engine's thread, between steps, so they must only hand things over. `on_text` gets each
    piece of the text, and `on_delta` the same divided into content, reasoning and tool calls. `on_done` then gets the
    reply, once, however it ended.

    With `valid_ends`, the reply has a given form, and is whole only if one of those tokens ends it.
    """

    def __init__(
        self,
        prompt_ids: list[int],
        limit: int,
        sampling: Sampling,
        end_ids: frozenset[int],
        *,
        detokenizer: Detokenizer | None,
        continues_text: bool,
        stop: tuple[str, ...],
        least_new_tokens: int,
        score_from: int | None,
        reader: Reader | None,
        constraint: Constraint | None,
        valid_ends: frozenset[int] | None,
        on_text: Callable[[str], object] | None,
        on_delta: Callable[[Delta], object] | None,
        on_done: Callable[[Reply], object],
        started: float,
    ) -> None:
        self.prompt_ids, self.continues_text = prompt_ids, continues_text
        self._detokenizer, self._started, self._ended = detokenizer, started, started
        self._on_text, self._on_done = on_text, on_done
        self._reader, self._on_delta = reader, on_delta
        streams = on_text or on_delta or stop
        self._writer = IncrementalDetokenizer(detokenizer, continues_text) if detokenizer and streams else None
        self._filter = StopFilter(stop) if stop else None
        self._stops_after, self._valid_ends = len(prompt_ids) + least_new_tokens, valid_ends
        self._pieces: list[str] = []
        self.request = Request(
            prompt_ids.copy(), limit, sampling, end_ids, self._end, self._add if self._writer else None
        )
        self.request.constraint, self.request.score_from = constraint, score_from

    def result(self) -> Generation:
        """After `on_done`: the finished reply, or else its error is raised."""
        request = self.request
        require_finished(request)
        new = request.tokens[len(self.prompt_ids) :]
        text = "".join(self._pieces)
        if self._detokenizer and not self._writer:
            text = self._detokenizer.text(new[:-1] if new and new[-1] in request.end_ids else new, self.continues_text)
        scored, first = request.score_from is not None, len(request.logprobs) - len(new)
        reply = Generation(
            text,
            new,
            self.prompt_ids,
            request.reason,
            reused_tokens=request.reused or 0,
            first_token_seconds=(request.first_token_at or self._ended) - self._started,
            seconds=self._ended - self._started,
            content=text,
            logprobs=request.logprobs[first:] if scored else None,
            top_logprobs=request.top_logprobs[first:] if scored else None,
            drafted_tokens=request.drafted,
            accepted_tokens=request.accepted,
        )
        if self._reader is None:
            return reply
        self._read_rest(text)
        return self._reader.with_parts(reply)

    def _read_rest(self, text: str) -> list[Delta]:
        assert self._reader
        new = self.request.tokens[len(self.prompt_ids) :]
        end = new.pop() if new[-1] in self.request.end_ids else None
        return self._reader.finish(new, end, text)

    def _add(self, token: int) -> bool:
        assert self._writer
        piece, stops = self._writer.add(token), self._filter
        if stops and len(self.request.tokens) > self._stops_after:
            piece = stops.add(piece)
        self._emit(piece)
        if self._on_delta and self._reader:
            for delta in self._reader.add(token, len(piece)):
                self._on_delta(delta)
        return stops is not None and stops.stopped

    def _emit(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            if self._on_text:
                self._on_text(piece)
            if self._on_delta and not self._reader:
                self._on_delta(Delta(content=piece))

    def _end(self, request: Request) -> None:
        self._ended, stops = time.perf_counter(), self._filter
        try:
            if self._writer and request.reason in ("stop", "length") and not (stops and stops.stopped):
                piece = self._writer.finish()
                if stops:
                    piece = stops.add(piece) + stops.held
                    request.reason = "stop" if stops.stopped else request.reason
                self._emit(piece)
            if request.reason == "stop" and self._valid_ends is not None:
                is_cut = request.tokens[-1] not in self._valid_ends or (stops and stops.stopped)
                request.reason = "length" if is_cut else "stop"
            if self._on_delta and self._reader and request.reason in ("stop", "length"):
                for delta in self._read_rest("".join(self._pieces)):
                    self._on_delta(delta)
        except Exception as error:
            request.reason, request.error = "error", error
        # The request and the callbacks hold this reply, which would then last until a garbage collection.
        on_done, self._on_done, self._on_text, self._on_delta = self._on_done, id, None, None
        request.on_token, request.on_end = None, id
        on_done(self)


class Stream:
    """The pieces of one reply's text. The model works ahead of the reader until the reply ends or this is closed."""

    generation: Generation | None = None
    """The whole reply, once the last piece has been read."""

    def __init__(self, owner: Generator, engine: Engine, reply: Reply, pieces: SimpleQueue[str | Reply]) -> None:
        self._reply, self._pieces = reply, pieces
        self._open: tuple[Generator, Engine] | None = owner, engine  # the engine closes when its owner goes

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self._open is None:
            raise StopIteration
        try:
            self._open[1].require_same_process()
            piece = self._pieces.get()
        except BaseException:
            self.close()
            raise
        if isinstance(piece, str):
            return piece
        closed, self._open = self._open is None, None
        if closed:  # by another thread, while this one waited
            raise StopIteration
        self.generation = piece.result()
        raise StopIteration

    def close(self) -> None:
        """End the reply here, and free its pages."""
        was, self._open = self._open, None
        if was is not None:
            was[1].cancel([self._reply.request])

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
