"""What `transcribe` returns."""

import html
from dataclasses import dataclass
from typing import NamedTuple


class Segment(NamedTuple):
    """A phrase, with the seconds from the recording's start at which it begins and ends."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcription:
    """The words of one recording. `str` of it is its text."""

    text: str
    language: str | None
    """The code of the spoken language, such as "en". None if none was given and the recording is silent."""
    segments: list[Segment]
    duration: float
    """In seconds."""

    def to_srt(self) -> str:
        """The segments as SubRip subtitles."""
        cues = (f"{span(segment, ',')}\n{_one_line(segment.text)}\n\n" for segment in self.segments)
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))

    def to_vtt(self) -> str:
        """The segments as WebVTT subtitles."""
        cues = (f"{span(each)}\n{html.escape(_one_line(each.text), quote=False)}\n\n" for each in self.segments)
        return "WEBVTT\n\n" + "".join(cues)

    def __str__(self) -> str:
        return self.text


def span(segment: Segment, point: str = ".") -> str:
    """Such as "00:01:02.500 --> 00:01:04.000"."""
    times = (round(seconds * 1000) for seconds in segment[:2])
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}" for ms in times
    )


def _one_line(text: str) -> str:
    """An empty line would end a subtitle."""
    return " ".join(text.split())
