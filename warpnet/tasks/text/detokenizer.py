"""New tokens to text, a token at a time, without splitting a character or passing a stop string."""

import re
from collections.abc import Sequence

from warpnet.errors import UnsupportedError
from warpnet.tasks.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the library makes of the first bytes of a character
_PROBE = "a 1 the"


class Detokenizer:
    """How one tokenizer's tokens read, at the start of a text or within one.

    SentencePiece drops the space before a text's first word. To keep it, tokens are decoded after an anchor.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._decode = decode = tokenizer.decode
        plain = (token for token in range(vocab_size) if (text := decode([token])).isascii() and text.isalnum())
        self._anchor = [token] if (token := next(plain, None)) is not None else []
        self._anchor_size = len(decode(self._anchor))
        self.pieces: dict[int, str] = {}
        """The tokens met so far that are whole characters, as they read within a text."""
        ids, writer = tokenizer.ids(_PROBE, special_tokens=False), IncrementalDetokenizer(self, within=False)
        if "".join(map(writer.add, ids)) + writer.finish() != decode(ids):
            raise UnsupportedError(
                "the decoder in tokenizer.json spells a token differently after different tokens, which WarpNet does "
                "not support; remove the tokenizer's files, and work on token ids"
            )

    def decode(self, ids: list[int], within: bool) -> str:
        """The text of `ids`."""
        return self._decode(self._anchor + ids)[self._anchor_size :] if within else self._decode(ids)

    def text(self, ids: list[int], within: bool) -> str:
        """What a `IncrementalDetokenizer` would make of `ids`."""
        text = self.decode(ids, within)
        if _UNFINISHED not in text:
            return text
        # SentencePiece would spoil every character in a run of bytes for one bad byte.
        writer = IncrementalDetokenizer(self, within)
        return "".join(map(writer.add, ids)) + writer.finish()


class IncrementalDetokenizer:
    """One reply's tokens to pieces of text. `within` says that the reply continues a text."""

    def __init__(self, detokenizer: Detokenizer, within: bool) -> None:
        self._detokenizer, self._pieces, self._within = detokenizer, detokenizer.pieces, within
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        if self._within and not self._held and (piece := self._pieces.get(token)) is not None:
            return piece
        held = self._held
        held.append(token)
        piece = self._detokenizer.decode(held, self._within)
        if piece.endswith(_UNFINISHED):
            return ""
        if not self._within:
            self._within = bool(self._detokenizer.decode(held, True))  # a special token does not start the text
        elif len(held) == 1:
            self._pieces[token] = piece
        held.clear()
        return piece

    def finish(self) -> str:
        """The tokens still held, with U+FFFD for a character that was never completed."""
        return self._detokenizer.decode(self._held, self._within) if self._held else ""


class StopFilter:
    """Passes text on up to the first stop string, holding back an end that could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = re.compile("|".join(sorted({re.escape(stop[0]) for stop in stops})))
        self.held = ""
        self.stopped = False

    def add(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        text, self.held = self.held + piece, ""
        if not self._initials.search(text):
            return text
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for initial in self._initials.finditer(text):
            end = text[initial.start() :]
            if any(stop.startswith(end) for stop in self._stops):
                self.held = end
                return text[: initial.start()]
        return text
