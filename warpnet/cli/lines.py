"""Decodes a byte stream into lines in one pass, whichever way it was saved."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from itertools import count

from warpnet.errors import InputError, WarpNetWarning

LONGEST_LINE = 64 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document; save it as CSV or plain text",
    b"\x1f\x8b": "compressed; unpack it, or pipe zcat's output to --input -",
    b"%PDF-": "a PDF; extract its text first",
    b"{\\rtf": "rich text; save it as plain text",
    b"PAR1\x15": "Parquet; convert it to JSONL",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
# Western words never have this many accented letters in a row; Cyrillic, Greek and East Asian code pages do.
# The second pattern is kana in Shift JIS.
_NOT_WESTERN = re.compile(rb"[\xb0-\xff]{5}|(?:[\x82\x83][\x40-\xfc]){2}")

# A lone surrogate stands for undecodable bytes, so that the fault is reported on its own line, not its buffer's first.
codecs.register_error("warpnet.mark", lambda error: ("\ud800", error.end))


def bad_line(name: str, line: int, problem: str) -> InputError:
    """The refusal of one line of the input called `name`."""
    return InputError(f"{name}, line {line}: {problem}")


def read_lines(stream: io.BufferedReader, name: str, encoding: str | None) -> Iterator[str]:
    """Each line, ending in "\\n" whatever the file's line ends are. Without `encoding`, the bytes decide."""
    head = stream.peek(4096)
    for signature, cure in _NOT_TEXT.items():
        if head.startswith(signature):
            raise InputError(f"{name} is {cure}")
    encoding = encoding or _declared_encoding(head)
    with io.TextIOWrapper(stream, encoding or "utf-8", "warpnet.mark" if encoding else "surrogateescape") as text:
        yield from _checked_lines(text, name, encoding)


def _checked_lines(text: io.TextIOWrapper, name: str, encoding: str | None) -> Iterator[str]:
    guesser = None if encoding else _Utf8OrWindows(name)
    for number in count(1):
        try:
            line = text.readline(LONGEST_LINE + 1)
        except UnicodeError as error:
            raise bad_line(name, number, f"not {encoding} text ({error}); name another with --encoding") from None
        if not line:
            return
        if len(line) > LONGEST_LINE:
            raise bad_line(name, number, f"longer than {LONGEST_LINE:,} characters; put each input on its own line")
        if "\0" in line:
            raise bad_line(name, number, "holds NUL bytes, so it is binary or needs --encoding, such as utf-16-le")
        if not line.isascii():
            if guesser:
                line = guesser.decode(line, number)
            elif _UNDECODED.search(line):
                raise bad_line(name, number, f"not valid {encoding}; repair it, or name the encoding with --encoding")
            line = line.lstrip("\ufeff")  # on any line, since joined files each bring their byte-order mark
        if line != "\x1a":  # the end-of-file mark of DOS tools
            yield line


def _declared_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) <= max(even, odd) // 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


class _Utf8OrWindows:
    """The first line that is not ASCII decides between UTF-8 and Windows-1252, and the rest must agree."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: tuple[int, bool] | None = None

    def decode(self, line: str, number: int) -> str:
        is_utf8 = not _UNDECODED.search(line)
        if self._first is None:
            self._first = number, is_utf8
        first, first_is_utf8 = self._first
        if is_utf8 != first_is_utf8:
            good, bad = (number, first) if is_utf8 else (first, number)
            problem = f"not UTF-8, although line {good} is; save the file in one encoding, or name it with --encoding"
            raise bad_line(self._name, bad, problem)
        if is_utf8:
            return line
        raw = line.encode("utf-8", "surrogateescape")
        western = raw.decode("cp1252", "surrogateescape")
        if _NOT_WESTERN.search(raw) or _UNDECODED.search(western):
            problem = "neither UTF-8 nor Windows-1252; name the encoding with --encoding, such as cp1251 or shift_jis"
            raise bad_line(self._name, number, problem)
        if number == first:
            message = f"{self._name}, line {number}: not UTF-8, so the file is read as Windows-1252 (see --encoding)"
            warnings.warn(message, WarpNetWarning, stacklevel=1)
        return western
