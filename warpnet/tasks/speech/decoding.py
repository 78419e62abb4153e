"""How one stretch of a recording is decoded, as a coroutine that asks for one request at a time."""

import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from warpnet.checkpoint.keys import warn
from warpnet.core.ops.speech import HOP_SAMPLES, SAMPLE_RATE
from warpnet.core.sampling import Bias, Sampling
from warpnet.engine import Request
from warpnet.engine.hearing import Window
from warpnet.tasks.media.audio import Audio
from warpnet.tasks.speech.segments import split_reply
from warpnet.tasks.speech.settings import Options, Settings
from warpnet.tasks.speech.stretches import Tape, is_silent, is_steady
from warpnet.tasks.text.tokenizer import Tokenizer
from warpnet.tasks.transcription import Segment

# From Whisper's paper: the temperatures of retries, and the signs of a bad reply and of a window without speech.
_RETRIES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION, _LEAST_LOGPROB, _NO_SPEECH_LOGPROB = 2.4, -1.0, -0.51  # the last is a probability of 0.6
# To noise, whisper-tiny answers "you" or "See you next time!" at -0.7 to -1, where real words alone get -0.1 to -0.35.
_FEW_TOKENS, _LEAST_LOGPROB_OF_FEW = 8, -0.5
_DECISIVE = 1000.0  # a bias beside which no other token can win


@dataclass(eq=False)
class Recording:
    """One input while it is transcribed."""

    audio: Audio
    language: str | None
    detecting: bool = False
    """Whether one of its stretches is about to find the language, so that the others should wait."""
    segments: list[Segment] = field(default_factory=list)
    """In the order in which they were decoded, and with their spaces."""
    samples: int = 0


class Turn(NamedTuple):
    """A request, and the window that must first be encoded for it, unless it is the last turn's."""

    request: Request
    window: Window | None
    brief: bool = False
    """Whether it takes a single step, after which a reply may follow."""


class _Reply(NamedTuple):
    tokens: list[int]
    timed: bool
    logprob: float
    """The mean."""
    overflows: bool
    """Whether it filled the model's context without ending."""


Turns = Generator[Turn | None, None, None]
"""It is resumed once the request has ended. None passes a round."""


@dataclass(frozen=True)
class Decoder:
    """The stretches of one call. `on_end` hears of each request's end, and `advance` of the samples that are done."""

    settings: Settings
    options: Options
    tokenizer: Tokenizer
    window_samples: int
    on_end: Callable[[Request], object]
    advance: Callable[[int], object]

    def turns(self, recording: Recording, tape: Tape) -> Turns:
        """Add the stretch's segments to its recording. Timestamps say where a window's successor begins."""
        long = len(tape.peek(self.window_samples + 1)) > self.window_samples
        timed, first_end = long or self.options.timestamps, tape.position + self.window_samples
        while heard := len(samples := tape.peek(self.window_samples)):
            # As in transformers, a short recording is padded with silence to one window, and a spectrogram with zeros.
            window = Window(samples, (heard if long else first_end - tape.position) // HOP_SAMPLES)
            if not is_silent(samples) and (reply := (yield from self._listen(recording, window, timed))):
                heard = self._note(recording, tape.position, heard, reply)
            tape.skip(heard)
            self.advance(heard)
        recording.samples = max(recording.samples, tape.position)

    def _listen(self, recording: Recording, window: Window, timed: bool) -> Generator[Turn | None, None, _Reply | None]:
        """The reply to one window, unless it has no speech."""
        steady, no_speech, probe = is_steady(window.samples), self.settings.marks.no_timestamps - 1, None
        while not steady and recording.language is None and recording.detecting:
            yield None
        if steady or recording.language is None:
            recording.detecting |= not steady
            yield Turn(probe := self._probe(), window, brief=True)
            if steady and no_speech in probe.top_logprobs[0]:  # Whisper would give it a language and confident words
                return None
        if recording.language is None:
            assert probe is not None
            codes = {token: code for code, token in self.settings.languages.items()}
            recording.language = codes[probe.tokens[1]]
        language, fixed = recording.language, self.options.temperature
        reply = yield from self._reply(language, timed, fixed or 0, None if probe else window)
        if reply.logprob < (_LEAST_LOGPROB if len(reply.tokens) > _FEW_TOKENS else _LEAST_LOGPROB_OF_FEW):
            if not probe:
                yield Turn(probe := self._probe(), None, brief=True)
            if probe.top_logprobs[0].get(no_speech, _NO_SPEECH_LOGPROB) > _NO_SPEECH_LOGPROB:
                return None
        # Speech may be repetitive or unclear, so only a reply that never ends is taken to have gone wrong.
        if reply.overflows and not self._is_sound(reply) and fixed is None:
            for temperature in _RETRIES if timed else (0, *_RETRIES):
                if self._is_sound(retry := (yield from self._reply(language, True, temperature, None))):
                    return retry
        return reply

    def _probe(self) -> Request:
        """The token after the start: the likeliest language, and before any bias, how likely there is no speech."""
        biases = tuple(Bias(token, _DECISIVE) for token in self.settings.languages.values())
        sampling = Sampling(reply_start=2, biases=biases, top_logprobs=1)
        return Request([self.settings.start], 2, sampling, frozenset(), self.on_end, score_from=1)

    def _reply(
        self, language: str, timed: bool, temperature: float, window: Window | None
    ) -> Generator[Turn, None, _Reply]:
        tokens, context = self.settings.prompt(self.options, language, timed=timed), self.settings.max_tokens
        start, end = len(tokens), self.settings.marks.end
        sampling = Sampling(temperature, seed=round(temperature * 1000), reply_start=start, top_logprobs=0)
        limit = min(start + self.options.max_new_tokens, context)
        request = Request(tokens, limit, sampling, frozenset([end]), self.on_end, score_from=start)
        yield Turn(request, window)
        reply = tokens[start : -1 if tokens[-1] == end else None]
        overflows = request.reason == "length" and limit == context
        return _Reply(reply, timed, sum(request.logprobs) / len(request.logprobs), overflows)

    def _is_sound(self, reply: _Reply) -> bool:
        """With timestamps, the next window takes up what did not fit."""
        text = self._text(reply.tokens).encode()
        repeats = len(text) > _MOST_COMPRESSION * len(zlib.compress(text))
        return not repeats and reply.logprob >= _LEAST_LOGPROB and (reply.timed or not reply.overflows)

    def _note(self, recording: Recording, position: int, length: int, reply: _Reply) -> int:
        """Keep a reply's segments, and return how many of its window's samples they account for."""
        first_time = self.settings.marks.no_timestamps + 1
        tokens = reply.tokens if reply.timed else [token for token in reply.tokens if token < first_time]
        phrases, heard = split_reply(tokens, first_time, length)
        for phrase in phrases:
            if (text := self._text(phrase.tokens)).strip():
                start, end = (round((position + place) / SAMPLE_RATE, 3) for place in phrase[:2])
                recording.segments.append(Segment(start, end, text))
        if reply.overflows and heard == length:
            warn(
                f"input {recording.audio.index} {recording.audio.name}gave more text from {position // SAMPLE_RATE} s "
                "on than the model can write for one window, so words there may be repeated or missing"
            )
        return heard

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token < self.settings.marks.end])
