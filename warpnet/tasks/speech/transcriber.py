"""Runs a speech model on recordings, in rounds: each stretch that has a slot has one request due at a time.

A round's requests are submitted together, so a lone caller's batches, and its results, are the same every time. Brief
ones get a round or two to themselves, so that the replies which follow them can share their steps with the others.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import repeat, takewhile
from operator import attrgetter
from queue import SimpleQueue
from typing import NamedTuple

from warpnet.checkpoint import Checkpoint
from warpnet.core.backend import Backend
from warpnet.core.ops.speech import SAMPLE_RATE
from warpnet.engine import Counters, Engine, Request
from warpnet.engine.hearing import Hearing, Window
from warpnet.errors import NumericError, OutOfMemoryError
from warpnet.models.speech import SpeechNetwork
from warpnet.tasks.encode import threads
from warpnet.tasks.generate.replies import require_finished
from warpnet.tasks.media.audio import Audio
from warpnet.tasks.speech.decoding import Decoder, Recording, Turn, Turns
from warpnet.tasks.speech.settings import Options, Settings
from warpnet.tasks.speech.stretches import Tape, stretches
from warpnet.tasks.text.tokenizer import Tokenizer
from warpnet.tasks.transcription import Transcription

_MOST_STRETCHES = 128  # of one call at a time, which bounds the audio that it holds
_MOST_BRIEF_ROUNDS = 2  # in a row, or a long hum would hold up every reply


class _Stretch(NamedTuple):
    recording: Recording
    turns: Turns


class Transcriber:
    """A speech model with its tokenizer and settings. Its engine closes when this goes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: SpeechNetwork,
        tokenizer: Tokenizer,
        backend: Backend,
        most_bytes: int | None,
    ) -> None:
        self.settings = settings = Settings(checkpoint, network, tokenizer)
        self._network, self._tokenizer, self._backend = network, tokenizer, backend
        self.hearing = Hearing(network, backend, settings.suppressed, settings.marks, most_bytes)
        self._engine_bytes = None if most_bytes is None else most_bytes - self.hearing.most_bytes
        self._round_size = min(backend.traits.ridge_rows, _MOST_STRETCHES)
        self._engine: Engine | None = None
        self._starting = threading.Lock()
        if backend.traits.pads_to_buckets:  # so that no request waits for the first graphs
            self.engine()

    def engine(self) -> Engine:
        """The engine, which this starts if need be."""
        with self._starting:
            if self._engine is None:
                self._engine = Engine(self._network, self._backend, None, self._engine_bytes, self.hearing)
                weakref.finalize(self, self._engine.close)
            return self._engine

    def counters(self) -> Counters:
        """What the engine holds and has done."""
        return Counters() if self._engine is None else self._engine.counters()

    def transcribe(
        self, inputs: Sequence[Audio], options: Options, advance: Callable[[int], object]
    ) -> list[Transcription]:
        """`advance` hears of the whole seconds that are done, and may raise to stop the work."""
        self.engine().require_same_process()
        done, window = SimpleQueue[Request](), self._network.encoder.window_samples
        unreported = 0

        def count(samples: int) -> None:
            nonlocal unreported
            seconds, unreported = divmod(unreported + samples, SAMPLE_RATE)
            advance(seconds)

        decoder = Decoder(self.settings, options, self._tokenizer, window, done.put, count)
        recordings = [Recording(audio, options.language) for audio in inputs]
        cut = (
            _Stretch(recording, decoder.turns(recording, tape))
            for recording in recordings
            for tape in stretches(Tape(recording.audio.blocks()), window, options.sequential)
        )
        # Files are read and cut half a round ahead.
        with closing(threads.ahead(lambda _: next(cut, None), repeat(None), 1, self._round_size // 2)) as read:
            self._run_rounds(takewhile(bool, read), done)
        return [_result(recording) for recording in recordings]

    def _run_rounds(self, waiting: Iterator[_Stretch | None], done: SimpleQueue[Request]) -> None:
        hearing, stretch, brief_rounds = self.hearing, next(waiting, None), 0
        running: dict[int, _Stretch] = {}  # by slot
        due: dict[int, Turn] = {}  # by slot, until its request has run

        def slots() -> Iterator[int]:
            """Those of the running stretches that have no request due, and then of as many new ones as can start."""
            nonlocal stretch
            yield from [slot for slot in running if slot not in due]
            while stretch and len(running) < self._round_size and (slot := hearing.take(wait=not running)) is not None:
                running[slot] = stretch
                yield slot
                stretch = next(waiting, None)

        def windows() -> Iterator[tuple[int, Window]]:
            """Note each stretch's next request, or let go of its slot."""
            for slot in slots():
                try:
                    turn = next(running[slot].turns)
                except StopIteration:
                    del running[slot]
                    hearing.give_back(slot)
                    continue
                if turn:
                    turn.request.encoded = slot
                    due[slot] = turn
                    if turn.window:
                        yield slot, turn.window

        try:
            while running or stretch:
                hearing.encode(windows())
                brief = [slot for slot, turn in due.items() if turn.brief and brief_rounds < _MOST_BRIEF_ROUNDS]
                brief_rounds = brief_rounds + 1 if brief else 0
                self._run_requests([due.pop(slot).request for slot in brief or list(due)], running, done)
        finally:
            for slot in running:
                hearing.give_back(slot)

    def _run_requests(self, requests: list[Request], running: dict[int, _Stretch], done: SimpleQueue[Request]) -> None:
        engine = self.engine()
        try:
            engine.submit(requests)
            for _ in requests:
                request = done.get()
                if isinstance(error := request.error, NumericError | OutOfMemoryError):
                    audio = running[request.encoded].recording.audio
                    raise audio.error(type(error), f"could not be transcribed: {error}") from error
                require_finished(request)
        except BaseException:
            engine.cancel(requests)
            raise


def _result(recording: Recording) -> Transcription:
    """The text is the segments' own, joined, since some languages put no spaces between them."""
    segments = sorted(recording.segments, key=attrgetter("start"))
    return Transcription(
        "".join(segment.text for segment in segments).strip(),
        recording.language,
        [segment._replace(text=segment.text.strip()) for segment in segments],
        recording.samples / SAMPLE_RATE,
    )
