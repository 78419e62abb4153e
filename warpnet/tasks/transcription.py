"""What `transcribe` returns."""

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

    def __str__(self) -> str:
        return self.text
