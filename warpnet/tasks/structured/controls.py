"""Tells the added tokens of a format from ordinary text that spells them.

Markers are found in a reply's text, with its special tokens spelled out. Where ordinary tokens spell one, a character
that no text holds is put inside the spelling, so that no marker matches there, and it is taken out afterwards.
"""

import re

from warpnet.tasks.structured.response_template import ResponseTemplate
from warpnet.tasks.text.detokenizer import Detokenizer
from warpnet.tasks.text.tokenizer import Tokenizer

_BREAK = "\udfff"  # a lone surrogate


class ControlTokens:
    """The added tokens that a template's markers may hold."""

    def __init__(self, template: ResponseTemplate, tokenizer: Tokenizer, detokenizer: Detokenizer) -> None:
        self.spellings: dict[int, str] = {}
        hidden = []
        for text in tokenizer.options.added_tokens:
            if len(text.strip()) > 1 and (token := tokenizer.token_id(text)) is not None:
                special = not detokenizer.token_bytes(token, True)
                if template.mentions(text, special=special):
                    self.spellings[token] = text
                    hidden += [text] if special else []
        self.ids = {text: token for token, text in self.spellings.items()}
        self.pattern = _any_of(list(self.ids))
        self.longest = max(map(len, self.ids), default=1)
        self._hidden = _any_of([*hidden, _BREAK])

    def escaped(self, text: str, before: str) -> str:
        """Ordinary text, made to spell no control token, even with the ordinary text `before` it."""
        joined = before + text
        ends = [found.end() - 1 for found in self.pattern.finditer(joined) if found.end() > len(before)]
        return _BREAK.join(joined[start:end] for start, end in zip([len(before), *ends], [*ends, None], strict=True))

    def shown(self, text: str) -> str:
        """A part of the reply as its reader sees it: unescaped, and without special tokens."""
        return self._hidden.sub("", text)

    def token_start(self, text: str, start: int, place: int) -> int:
        """`place`, or the start of the control token that it lies within. No token begins before `start`."""
        for found in self.pattern.finditer(text, max(start, place - self.longest), place + self.longest):
            if found.start() < place < found.end():
                return found.start()
        return place


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
