"""New tokens to text, a token at a time, without splitting a character or passing a stop string."""

import codecs
import re
from collections.abc import Sequence

from warpnet.errors import UnsupportedError
from warpnet.tasks.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # what the library makes of bytes that are not a whole character
_PROBE = "a 1 the"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # how SentencePiece spells a byte
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class Detokenizer:
    """How one tokenizer's tokens read, at the start of a text or `within` one.

    SentencePiece drops the space before a text's first word. To keep it, tokens are decoded after an ordinary token,
    whose text is then removed.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        decode = tokenizer.decode
        ordinary = (token for token in range(vocab_size) if (text := decode([token])).isascii() and text.isalnum())
        self._prefix = [token] if (token := next(ordinary, None)) is not None else []
        self._prefix_size = len(decode(self._prefix))
        self._bytes: dict[tuple[int, bool], bytes] = {}
        self.has_byte_tokens = tokenizer.token_id("<0x80>") is not None
        ids = tokenizer.ids(_PROBE, special_tokens=False)
        if self._token_by_token(ids, within=False) != decode(ids):
            raise UnsupportedError(
                "the decoder in tokenizer.json spells a token differently after different tokens, which WarpNet does "
                "not support; remove the tokenizer's files, and work on token ids"
            )

    def decode(self, ids: list[int], within: bool) -> str:
        """The library's text for `ids`."""
        if within:
            return self._tokenizer.decode(self._prefix + ids)[self._prefix_size :]
        return self._tokenizer.decode(ids)

    def text(self, ids: list[int], within: bool) -> str:
        """The text that an `IncrementalDetokenizer` would give for `ids`."""
        text = self.decode(ids, within)
        # For one bad byte, the library replaces every character in a run of SentencePiece's byte tokens.
        return self._token_by_token(ids, within) if _REPLACEMENT in text else text

    def token_bytes(self, token: int, within: bool) -> bytes:
        """A token's text in UTF-8, which may begin or end inside a character. A special token has none."""
        if (found := self._bytes.get((token, within))) is None:
            text = self.decode([token], within)
            found = text.encode()
            if _REPLACEMENT in text:
                spelling = self._tokenizer.token(token) or ""
                if byte := _BYTE_TOKEN.fullmatch(spelling):
                    found = bytes.fromhex(byte[1])
                elif set(spelling) <= _BYTE_OF.keys():
                    found = bytes(_BYTE_OF[character] for character in spelling)
            self._bytes[token, within] = found
        return found

    def _token_by_token(self, ids: list[int], within: bool) -> str:
        incremental = IncrementalDetokenizer(self, within)
        return "".join(map(incremental.add, ids)) + incremental.finish()


class IncrementalDetokenizer:
    """One reply's tokens to pieces of text. `within` says that the reply continues a text."""

    def __init__(self, detokenizer: Detokenizer, within: bool) -> None:
        self._token_bytes = detokenizer.token_bytes
        self._within = within
        # As in the library, each bad byte token becomes one U+FFFD, and byte-level BPE gives one for a cut character.
        self._errors = "surrogateescape" if detokenizer.has_byte_tokens else "replace"
        self._pending = b""  # the start of a character

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        data = self._pending + self._token_bytes(token, self._within)
        self._within = self._within or bool(self._token_bytes(token, True))  # a special token does not start the text
        return self._decode(data, final=False)

    def finish(self) -> str:
        """U+FFFD for a character that was never completed, or else nothing."""
        return self._decode(self._pending, final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        text, used = codecs.utf_8_decode(data, self._errors, final)
        self._pending = data[used:]
        return text if text.isascii() else text.translate(_ESCAPED_BYTES)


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
