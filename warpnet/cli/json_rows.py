"""Reads JSON lines and JSON arrays, a value at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from warpnet.cli.decoding import BYTE_ORDER_MARK, LONGEST_LINE, bad_line
from warpnet.errors import InputError

# Python's own json.dump writes a missing value as NaN.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_NOT_SPACE = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")


def read_json_lines(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[int, Any]]:
    """The value on each numbered line."""
    for line, text in lines:
        try:
            yield line, _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            cure = "write one object or string on each line, or pass --format json for an array"
            raise _not_json(name, line, error, cure) from None


class JsonReader:
    """The items of an array, or else values that follow one another, as JSON lines do."""

    def __init__(self, blocks: Iterator[str], name: str) -> None:
        self._blocks = blocks
        self._name = name
        self._text = ""
        self._position = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """The line on which each value starts, and the value."""
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise bad_line(self._name, self._line, "expected ',' or ']' after an item; the file may be cut short")
        if self._peek():
            raise bad_line(self._name, self._line, "more follows the end of the array; join the arrays into one")

    def _peek(self) -> str:
        """Skips white space, and gives the next character, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                break
            except (ValueError, RecursionError) as error:
                # A value that is damaged cannot be told from one that goes on in the next block, until the limit.
                if len(self._text) - self._position > LONGEST_LINE or not self._read_more():
                    cure = f"repair the item that starts here, and keep it under {LONGEST_LINE:,} characters"
                    raise _not_json(self._name, self._line, error, cure) from None
        line = self._line
        self._advance(end)
        return line, value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is parsed only a few times. False at the end."""
        unread = self._text[self._position :]
        pieces, added = [unread], 0
        for block in self._blocks:
            pieces.append(block)
            added += len(block)
            if added > len(unread):
                break
        self._text, self._position = "".join(pieces), 0
        return added > 0


def _not_json(name: str, line: int, error: Exception, cure: str) -> InputError:
    return bad_line(name, line, f"not JSON ({getattr(error, 'msg', 'too deep or too long')}); {cure}")
