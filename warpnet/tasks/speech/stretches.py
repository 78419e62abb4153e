"""Cuts a recording into *stretches*. Each is transcribed window after window, and many go side by side."""

from collections.abc import Iterable, Iterator

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.ops.speech import HOP_SAMPLES, SAMPLE_RATE

SEQUENTIAL_WINDOWS = 4  # a recording no longer than this gains little from being cut
_PAUSE_HOPS = 30  # 0.3 s, longer than the closure of a consonant
_SILENT_POWER = 1e-7  # 70 dB below full scale, which is still 20 dB above the dither of 16-bit audio
_SYLLABLE_SAMPLES = SAMPLE_RATE // 5
_STEADY_RANGE = 1.5  # of power. Noise stays within 1.3, also in an MP3; with speech as loud as a pink noise it is 2.1


class Tape:
    """Samples that are read once, in order, with only those near the place in memory."""

    def __init__(self, blocks: Iterable[Array], position: int = 0) -> None:
        self._blocks, self._ahead = iter(blocks), np.empty(0, np.float32)
        self.position = position
        """The next sample's index in the recording."""

    def peek(self, count: int) -> Array:
        """The next `count` samples, or as many as are left."""
        parts, held = [self._ahead] if len(self._ahead) else [], len(self._ahead)
        while held < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        if parts:
            self._ahead = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self._ahead[:count]

    def skip(self, count: int) -> None:
        """Move past samples that have been peeked at."""
        self._ahead = self._ahead[count:]
        self.position += count


def stretches(tape: Tape, window: int, sequential: bool | None) -> Iterator[Tape]:
    """The whole tape if it is `sequential`, as a short one is by default; or else pieces that each fill one window."""
    if sequential or (sequential is None and len(tape.peek((most := SEQUENTIAL_WINDOWS * window) + 1)) <= most):
        yield tape
        return
    while len(samples := tape.peek(window + 1)):
        piece = samples if len(samples) <= window else samples[: _pause(samples[:window])]
        yield Tape([piece], tape.position)
        tape.skip(len(piece))


def is_silent(samples: Array) -> bool:
    """Whether there is nothing to hear. Whisper makes up words for such a window."""
    seconds = (samples[start : start + SAMPLE_RATE] for start in range(0, len(samples), SAMPLE_RATE))
    return not any((_powers(second) > _SILENT_POWER).any() for second in seconds)


def is_steady(samples: Array) -> bool:
    """Whether a second or more of sound keeps one loudness, as the hiss or hum of an empty room does."""
    if len(samples) < SAMPLE_RATE:
        return False
    powers = _powers(np.diff(samples), _SYLLABLE_SAMPLES)  # differences weaken a rumble, whose power wanders
    return bool(powers.max() < _STEADY_RANGE * powers.min())


def _pause(samples: Array) -> int:
    """The middle of the quietest moment in the last fifth. Of two that are nearly as quiet, the later wins."""
    start = len(samples) // HOP_SAMPLES * 4 // 5
    powers = _powers(samples[start * HOP_SAMPLES :])
    span = min(_PAUSE_HOPS, len(powers))
    loudness = np.convolve(powers + _SILENT_POWER, np.ones(span), "valid")
    return (start + int((loudness * np.linspace(2, 1, len(loudness))).argmin()) + (span + 1) // 2) * HOP_SAMPLES


def _powers(samples: Array, size: int = HOP_SAMPLES) -> Array:
    """The variance of each whole run of `size` samples, which leaves out a constant offset."""
    runs = samples[: len(samples) // size * size].reshape(-1, size)
    powers: Array = np.vecdot(runs, runs) / size - np.square(runs @ np.full(size, 1 / size, "f"))
    return powers
