"""Reads the timestamps in one window's reply, as transformers does. Places are samples from the window's start."""

from itertools import pairwise
from typing import NamedTuple

from warpnet.models.speech import POSITION_SAMPLES


class Phrase(NamedTuple):
    """A segment's tokens, with its timestamps among them."""

    start: int
    end: int
    tokens: list[int]


def split_reply(tokens: list[int], first_time: int, length: int) -> tuple[list[Phrase], int]:
    """The phrases in a window of `length` samples, and where the next window begins.

    A segment that the reply opens but does not close is cut off by the window's end, so the next window has it.
    """

    def place(token: int) -> int:
        return min((token - first_time) * POSITION_SAMPLES, length)

    timed = [token >= first_time for token in tokens]
    cuts = [index for index, pair in enumerate(pairwise(timed), 1) if all(pair)]
    if not cuts:
        last = max(tokens, default=0)
        return [Phrase(0, place(last) if last > first_time else length, tokens)], length
    finished = timed[-2:] == [False, True]
    bounds = pairwise([0, *cuts, len(tokens)] if finished else [0, *cuts])
    phrases = [Phrase(place(tokens[start]), place(tokens[stop - 1]), tokens[start:stop]) for start, stop in bounds]
    return phrases, length if finished else phrases[-1].end or length
