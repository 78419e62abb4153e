"""Where each token lies in the user's text. tokenizers 1.x does not say, so both of its versions are treated alike.

Leaving white space aside, the tokens' spellings, end to end, are the normalised text. The tokenizer's own normaliser
tells what each character becomes, which gives every byte of that text its origin. Each token is then checked against
those bytes, so a tokenizer that breaks the rule is refused, and never given offsets that are only nearly right.
"""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import UnsupportedError
from warpnet.tasks.faults import blame
from warpnet.tasks.text.tokenizer import Tokenizer
from warpnet.tasks.text.tokenizer_classes import Json, byte_level_step

# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_LETTERS = {byte: letter for letter, byte in _BYTES.items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_LONGEST_CLUSTER = 32  # characters that a normaliser may treat as one, such as a letter with its accents
_FIRST_UNSPACED = "\u0e00"  # Thai; from here on come the scripts that need put no spaces between words
_CACHED = 1 << 16


class Located(NamedTuple):
    """A text's tokens, without special ones. The span of a token for white space may be empty."""

    text: str
    ids: list[int]
    starts: list[int]
    ends: list[int]

    def has_text(self, place: int) -> bool:
        """Whether a token is more than white space."""
        return bool(self.text[self.starts[place] : self.ends[place]].strip())

    def span(self, first: int, stop: int) -> tuple[int, int]:
        """The characters of the tokens from `first` up to `stop`, less any white space around them."""
        filled = [place for place in range(first, stop) if self.has_text(place)]
        start, end = (self.starts[filled[0]], self.ends[filled[-1]]) if filled else (0, 0)
        piece = self.text[start:end]
        return end - len(piece.lstrip()), start + len(piece.rstrip())


class _Normalised(NamedTuple):
    """A normalised text without its white space, and the span of characters that each byte comes from."""

    data: bytes
    starts: Array
    ends: Array


class Locator:
    """Tokenises texts and finds their tokens' characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._spelling = tokenizer, tokenizer.options.spelling
        unknown = self._spelling.unknown
        self._unknown = tokenizer.token_id(unknown) if isinstance(unknown, str) else unknown
        self._added = frozenset(tokenizer.options.added_tokens)
        # Wide spaces stay in the normalised text, since a token may hold a part of one. So do those that are unknown.
        blanks = " " + "".join(
            it for it in "\t\n\r\v\f" if self._unknown not in tokenizer.ids(it, special_tokens=False)
        )
        self._without_blanks = partial(_without_blanks, self._spelling.space.encode(), blanks.encode())
        self._normalise = partial(_normalise, _byte_tokenizer(self._spelling.normalizer), self._without_blanks)
        self._normalise_short = lru_cache(_CACHED)(self._normalise)
        self._spelled: dict[int, bytes] = {}

    def locate(self, text: str, ids: list[int], index: int) -> Located:
        """The spans of `ids`, which are the tokens of input `index`."""
        for normalise in (self._by_character, self._by_cluster):
            if (source := normalise(text)) and (spans := self._byte_spans(text, ids, source)):
                first, stop = np.array(spans, np.intp)
                starts = np.append(source.starts, len(text))[first]
                ends = np.where(stop > first, np.append(0, source.ends)[stop], starts)
                return Located(text, ids, starts.tolist(), ends.tolist())
        raise blame(UnsupportedError, index, "has tokens that do not spell its text, so their offsets are unknown")

    def continues_word(self, tokens: Located, place: int) -> bool:
        """Whether the token at `place` belongs to the same word as the one before it."""
        if not 0 < place < len(tokens.ids):
            return False
        if self._spelling.prefix:
            return (self._tokenizer.token(tokens.ids[place]) or "").startswith(self._spelling.prefix)
        start, before = tokens.starts[place], tokens.ends[place - 1]
        if start == tokens.ends[place] or start > before:
            return False
        if start < before or tokens.starts[place - 1] == before:  # they share a character, or the first is a space
            return True
        left, right = tokens.text[start - 1], tokens.text[start]
        if left.isspace() or right.isspace():
            return False
        if any(side >= _FIRST_UNSPACED and unicodedata.category(side) == "Lo" for side in (left, right)):
            return False
        alike = left.isalpha() == right.isalpha() and left.isnumeric() == right.isnumeric()
        return alike or not self._spelling.byte_level  # which also divides letters, digits and punctuation

    def _by_character(self, text: str) -> _Normalised:
        pieces = list(map(self._normalise_short, text))
        starts = np.repeat(np.arange(len(text)), np.fromiter(map(len, pieces), np.intp, len(pieces)))
        return _Normalised(b"".join(pieces), starts, starts + 1)

    def _by_cluster(self, text: str) -> _Normalised | None:
        """For a text whose characters affect each other, as when a letter and an accent are composed into one."""
        data = self._normalise(text)
        clusters: list[tuple[int, int, int]] = []  # the start, end and normalised size of each
        start, done = 0, 0
        while start < len(text):
            end = self._cluster_end(text, start, start + 1, data, done)
            failed_at = start
            while end is None and clusters and failed_at - start < _LONGEST_CLUSTER:  # it joins those before it
                start, _, size = clusters.pop()
                done -= size
                end = self._cluster_end(text, start, failed_at + 1, data, done)
            if end is None:
                return None
            clusters.append((start, end, len(self._normalise_short(text[start:end]))))
            start, done = end, done + clusters[-1][2]
        starts, ends, sizes = np.array(clusters, np.intp).reshape(-1, 3).T
        return _Normalised(data, np.repeat(starts, sizes), np.repeat(ends, sizes)) if done == len(data) else None

    def _cluster_end(self, text: str, start: int, least: int, data: bytes, done: int) -> int | None:
        ends = range(least, min(start + _LONGEST_CLUSTER, len(text)) + 1)
        return next((end for end in ends if data.startswith(self._normalise_short(text[start:end]), done)), None)

    def _byte_spans(self, text: str, ids: list[int], source: _Normalised) -> tuple[list[int], list[int]] | None:
        """The bytes at which each token starts and stops, or None if the tokens do not spell the text."""
        data, at = source.data, 0
        firsts: list[int] = []
        stops: list[int] = []
        for place, token in enumerate(ids):
            spelled = self._spell(token)
            if token == self._unknown and at < len(data) and not self._is_written_out(token, text, source, at):
                sharing = range(bisect_left(firsts, bisect_left(source.starts, source.starts[at])), place)
                firsts.append(at)
                stops.append(at := self._unknown_end(text, source, at, sum(firsts[n] < stops[n] for n in sharing)))
                continue
            while at < len(data) and not data.startswith(spelled, at) and self._may_drop(text, source, at):
                at += 1
            if not data.startswith(spelled, at) and place and ids[place - 1] == self._unknown:
                at = stops[-1] = _start_after_unknown(spelled, source, firsts[-1], stops[-1])
            if at < 0 or not data.startswith(spelled, at):
                return None
            firsts.append(at)
            stops.append(at := at + len(spelled))
        return (firsts, stops) if all(self._may_drop(text, source, rest) for rest in range(at, len(data))) else None

    def _may_drop(self, text: str, source: _Normalised, at: int) -> bool:
        """Whether a byte may belong to no token: it is part of a wide space, or the vocabulary has nothing for it."""
        origin = text[source.starts[at] : source.ends[at]]
        if origin.isspace():
            return True
        if self._spelling.byte_level:
            return self._tokenizer.token_id(_LETTERS[source.data[at]]) is None
        return not self._filled_ids(origin)

    def _is_written_out(self, token: int, text: str, source: _Normalised, at: int) -> bool:
        """Whether the text itself has a token such as [UNK] here."""
        spelled = re.escape(self._tokenizer.token(token) or "")
        found = re.compile(rf"(\s*){spelled}").match(text, source.starts[at])
        return found is not None and not self._filled_ids(found[1])

    def _unknown_end(self, text: str, source: _Normalised, at: int, before: int) -> int:
        """An unknown token has no spelling. It ends where one more character would bring another token.

        Its first character, if that is one such as "½", may have given some tokens `before` it.
        """

        def overshoots(last: int) -> bool:
            ids = self._filled_ids(text[source.starts[at] : source.ends[last]])[before:]
            return len(ids) > 1 and ids[0] == self._unknown

        size, reach = len(source.data), 4
        while at + reach < size and not overshoots(at + reach):
            reach *= 2
        return bisect_left(range(size), True, at + 1, min(at + reach, size), key=overshoots)

    def _filled_ids(self, text: str) -> list[int]:
        return [token for token in self._tokenizer.ids(text, special_tokens=False) if self._spell(token)]

    def _spell(self, token: int) -> bytes:
        if (spelled := self._spelled.get(token)) is None:
            spelled = self._spelled[token] = self._bytes_of(self._tokenizer.token(token) or "")
        return spelled

    def _bytes_of(self, token: str) -> bytes:
        if token in self._added:
            return self._normalise(token)
        if self._spelling.byte_level:
            return self._without_blanks(bytes(_BYTES[letter] for letter in token))
        if byte := _FALLBACK_BYTE.fullmatch(token):
            return self._without_blanks(bytes.fromhex(byte[1]))
        bare = token.removeprefix(self._spelling.prefix).removesuffix(self._spelling.suffix)
        return self._without_blanks((bare or token).encode())


def _start_after_unknown(spelled: bytes, source: _Normalised, first: int, stop: int) -> int:
    """Where a token starts that does not follow the unknown one from `first` to `stop` exactly, or else -1.

    They may share a character such as "½". Or this token's first letter is unknown alone, and was taken for that one's.
    """
    last = bisect_right(source.starts, source.starts[stop - 1]) - 1
    later = source.data.find(spelled, stop, last + len(spelled))
    return later if later >= 0 else source.data.rfind(spelled, first + 1, stop + len(spelled))


def _byte_tokenizer(normalizer: Json | None) -> Any:
    """A tokenizer whose ids are the bytes of the normalised text, since 1.x runs no normaliser by itself."""
    import tokenizers

    model = {"type": "BPE", "vocab": _BYTES, "merges": []}
    parts = {"normalizer": normalizer, "pre_tokenizer": byte_level_step(), "post_processor": None, "decoder": None}
    source = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [], **parts, "model": model}))
    return source.compile() if hasattr(source, "compile") else source


def _normalise(byte_tokenizer: Any, without_blanks: Callable[[bytes], bytes], text: str) -> bytes:
    return without_blanks(bytes(byte_tokenizer.encode(text).ids))


def _without_blanks(space: bytes, blanks: bytes, data: bytes) -> bytes:
    return data.replace(space, b"").translate(None, blanks)
