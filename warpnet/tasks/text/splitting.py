"""Divides a text into pieces that each fit a limit of tokens.

Pieces are measured by tokenising them, since a piece alone can have other tokens than it has inside the text.
"""

import re
from collections.abc import Callable

from warpnet.errors import InputError

# Where a piece should end, best first, and the share of the longest possible piece that such an end must keep.
_BREAKS = (
    (re.compile(r"\n\s*\n\s*"), 0.75),
    (re.compile(r"[.!?][\"')\]]*\s+|[\u3002\uff01\uff1f\n]\s*"), 0.75),
    (re.compile(r"\s+"), 0.0),
)
_WORD_START = re.compile(r"(?<=\s)\S")
_FIRST_GUESS = 256  # characters


def split_text(text: str, fits: Callable[[str], bool], may_overlap: Callable[[str], bool] | None) -> list[str]:
    """Consecutive pieces that `fits` accepts. Each repeats as much of the one before as `may_overlap` accepts."""
    pieces: list[str] = []
    start, done = 0, 0  # the next piece's start, and the end of the last one
    while done < len(text):
        guess = len(pieces[-1]) if pieces else _FIRST_GUESS
        end = _piece_end(text, start, done, fits, guess)
        if end is None and start < done:  # the overlap leaves no room for more
            start = done
            continue
        if end is None:
            raise InputError(f"max_tokens leaves no room for the character {text[start]!r}; raise it")
        pieces.append(text[start:end])
        start = end - _overlap(pieces[-1], may_overlap) if may_overlap else end
        done = end
    return pieces


def _piece_end(text: str, start: int, done: int, fits: Callable[[str], bool], guess: int) -> int | None:
    """The best end beyond `done` for a piece from `start`, or None if no such piece fits."""
    longest = start + _largest(lambda size: fits(text[start : start + size]), len(text) - start, guess)
    if longest == len(text):
        return longest
    for pattern, share in _BREAKS:
        least = max(done, start + int(share * (longest - start)))
        for found in reversed(list(pattern.finditer(text, least, longest + 1))):
            # White space goes with this piece if there is room for it, and otherwise with the next.
            for end in (found.end(), found.start() + len(found[0].rstrip())):
                if done < end <= longest and text[done:end].strip() and fits(text[start:end]):
                    return end
    return longest if longest > done else None


def _overlap(piece: str, may_overlap: Callable[[str], bool]) -> int:
    """How many of a piece's last characters the next one repeats: whole words, if there are any."""
    size = _largest(lambda size: may_overlap(piece[-size:]), len(piece) - 1, _FIRST_GUESS)
    for word in _WORD_START.finditer(piece, len(piece) - size):
        if may_overlap(piece[word.start() :]):
            return len(piece) - word.start()
    return 0 if _WORD_START.search(piece, max(len(piece) - size - _FIRST_GUESS // 8, 0)) else size


def _largest(accepts: Callable[[int], bool], most: int, guess: int) -> int:
    """A size up to `most` that is accepted where the next is not, or else 0. The search starts near `guess`."""
    low, step = 0, max(guess // 8, 1)
    high = min(guess, most)
    while high and accepts(high):
        if high == most:
            return most
        low, high = high, min(high + step, most)
        step *= 2
    while high - low > 1:
        middle = (low + high) // 2
        if accepts(middle):
            low = middle
        else:
            high = middle
    return low
