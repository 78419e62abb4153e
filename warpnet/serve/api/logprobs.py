"""Tokens' log-probabilities, as OpenAI's routes write them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from warpnet.tasks.generate.generator import Generator
from warpnet.tasks.generate.replies import Reply
from warpnet.tasks.text.detokenizer import IncrementalDetokenizer


class Token(NamedTuple):
    """One token that was or could have been at some place."""

    id: int
    text: str
    """Also a special token's. A part of a character is written as in `bytes:\\xf0\\x9f`."""
    data: bytes
    """What it adds to the reply, which for a special token is nothing."""
    logprob: float | None
    """None for a prompt's first token."""


class Place(NamedTuple):
    """A token of a reply or of an echoed prompt, and the likeliest ones there."""

    token: Token
    alternatives: list[Token]
    offset: int
    """In the characters of the choice's text."""


class PlaceReader:
    """Goes through one reply's tokens as they come. `echo` is the text of its prompt, if that is shown first."""

    def __init__(self, generator: Generator, reply: Reply, echo: str | None) -> None:
        assert generator.detokenizer
        self._tokenizer, self._detokenizer = generator.require_tokenizer(), generator.detokenizer
        self._reply, self._echo = reply, echo or ""
        self._next = len(reply.prompt_ids) if echo is None else 0
        self._start_text(offset=0, within=False)

    def take(self, end: int) -> list[Place]:
        """The places since the last call, up to the length `end` of prompt and reply."""
        start, self._next = self._next, max(end, self._next)
        return [self._read(place) for place in range(start, end)]

    def _start_text(self, offset: int, within: bool) -> None:
        self._offset, self._within = offset, within
        self._text = IncrementalDetokenizer(self._detokenizer, within)

    def _read(self, place: int) -> Place:
        reply, request = self._reply, self._reply.request
        if place == len(reply.prompt_ids):
            self._start_text(len(self._echo), reply.continues_text)
        assert request.score_from
        row = place - request.score_from
        token = self._token(request.tokens[place], request.logprobs[row] if place else None)
        alternatives = [self._token(*pair) for pair in request.top_logprobs[row].items()] if place else []
        found = Place(token, alternatives, self._offset)
        is_typed_special = not token.data and self._echo.startswith(token.text, self._offset)
        self._offset += len(self._text.add(token.id)) + (len(token.text) if is_typed_special else 0)
        self._within = self._within or bool(self._detokenizer.token_bytes(token.id, True))
        return found

    def _token(self, token: int, logprob: float | None) -> Token:
        data = self._detokenizer.token_bytes(token, self._within)
        if not self._detokenizer.token_bytes(token, True):
            return Token(token, self._tokenizer.token(token) or f"token_id:{token}", data, logprob)
        try:
            return Token(token, data.decode(), data, logprob)
        except UnicodeDecodeError:
            return Token(token, "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data, logprob)


def as_objects(places: Sequence[Place]) -> list[dict[str, Any]]:
    """The form of chats and responses."""
    return [_object(place.token) | {"top_logprobs": list(map(_object, place.alternatives))} for place in places]


def as_columns(places: Sequence[Place]) -> dict[str, list[Any]]:
    """The form of completions."""
    return {
        "tokens": [place.token.text for place in places],
        "token_logprobs": [place.token.logprob for place in places],
        "top_logprobs": list(map(_by_text, places)),
        "text_offset": [place.offset for place in places],
    }


def _object(token: Token) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}


def _by_text(place: Place) -> dict[str, float | None] | None:
    """The alternatives and the token itself, best first. Of two tokens with one text, the likelier is kept."""
    if place.token.logprob is None:
        return None
    logprobs: dict[str, float | None] = {}
    for token in (*place.alternatives, place.token):
        logprobs.setdefault(token.text, token.logprob)
    return logprobs
