"""Turns a stream of bytes into text, a block at a time."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

from warpnet.cli.console import warn
from warpnet.errors import InputError

LONGEST_LINE = 64 << 20
BYTE_ORDER_MARK = "\ufeff"

_BLOCK_BYTES = 64 << 10
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_CURE = "repair the file, or name its encoding with --encoding, such as cp1251, shift_jis or utf-16-le"
# Other code pages read as Windows-1252 without an error, but no Western word has five accented letters in a row, or
# the bytes of six Chinese characters, or those of two Japanese kana.
_NOT_WESTERN = re.compile(rb"[\xb0-\xff]{5}|(?:[\xa1-\xf9][\x40-\xfe]){6}|(?:[\x82\x83][\x40-\xfc]){2}")
_DOS_END_OF_FILE = "\x1a"
# Stands in for bytes that cannot be decoded, so that their line can be named. No valid text holds it.
_UNDECODABLE = "\ud800"
codecs.register_error("warpnet.mark", lambda error: (_UNDECODABLE, error.end))


def bad_line(name: str, line: int, problem: str) -> InputError:
    """The refusal of one line of the input called `name`."""
    return InputError(f"{name}, line {line}: {problem}")


def read_text(stream: io.BufferedIOBase, name: str, encoding: str | None) -> Iterator[str]:
    """Blocks of text, with "\\n" for every kind of line end. Without an `encoding`, chardet chooses one."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    first_lines: dict[str, int] = {}
    line = 1
    try:
        for decoded, used in _decode(stream, encoding):
            text = newlines.decode(decoded)
            for character, problem in (("\0", "holds NUL bytes"), (_UNDECODABLE, f"not valid {used}")):
                if character in text:
                    raise bad_line(name, line + text.count("\n", 0, text.index(character)), f"{problem}; {_CURE}")
            if used == "cp1252" and not encoding:
                _check_windows_1252(text, name, line, first_lines)
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        raise bad_line(name, line, f"not {encoding} text ({error}); {_CURE}") from None
    yield newlines.decode("", final=True)


def split_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Each line of `blocks`, with its line end."""
    count, unfinished = 0, ""
    for block in blocks:
        *lines, rest = block.split("\n")
        if len(unfinished) + len(lines[0] if lines else rest) > LONGEST_LINE:
            raise bad_line(name, count + 1, f"longer than {LONGEST_LINE:,} characters; put each input on its own line")
        for line in lines:
            yield f"{unfinished}{line}\n".lstrip(BYTE_ORDER_MARK)  # joined files each bring a mark
            unfinished = ""
        count += len(lines)
        unfinished += rest
    if unfinished not in ("", _DOS_END_OF_FILE):
        yield unfinished.lstrip(BYTE_ORDER_MARK)


def _decode(stream: io.BufferedIOBase, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Each block's text and encoding. ASCII needs no choice, so that waits for the first block that is not ASCII."""
    blocks = iter(partial(stream.read1, _BLOCK_BYTES), b"")
    for block in blocks:
        if not encoding and block.isascii() and b"\0" not in block:
            yield block.decode(), "ascii"
            continue
        if not encoding and not block.endswith(b"\n"):
            # The block may end inside its only telling character. UTF-32 needs a multiple of 4 bytes.
            block += stream.read(_BLOCK_BYTES - len(block) % 4)
        encoding = encoding or _detect(block)
        for text in codecs.iterdecode(chain([block], blocks), encoding, "warpnet.mark"):
            yield text, encoding


def _detect(sample: bytes) -> str:
    """One of `_ENCODINGS`. chardet names none if control characters abound, and such bytes must be valid UTF-8."""
    import chardet

    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "utf-8"


def _check_windows_1252(text: str, name: str, start: int, first_lines: dict[str, int]) -> None:
    """Warns, showing how the first accented words were read. Refuses another alphabet, or lines of UTF-8 too.

    `first_lines` keeps, from one block to the next, the first line that is valid UTF-8 and the first that is not.
    """
    notice = None
    for number, line in enumerate(text.split("\n"), start):
        if line.isascii():
            continue
        saved = line.encode("cp1252")
        is_utf8 = _UNDECODABLE not in saved.decode("utf-8", "warpnet.mark")
        if not is_utf8 and _NOT_WESTERN.search(saved):
            raise bad_line(name, number, f"neither UTF-8 nor Windows-1252; {_CURE}")
        if not first_lines and not is_utf8:
            words = " ".join(word for word in line.split(" ") if not word.isascii())
            notice = f"{name}, line {number}: not UTF-8, so the file is read as Windows-1252, giving {words[:40]!r}"
        first_lines.setdefault("utf-8" if is_utf8 else "other", number)
        if len(first_lines) == 2:
            raise bad_line(name, first_lines["other"], f"not UTF-8, although line {first_lines['utf-8']} is; {_CURE}")
    if notice:
        warn(f"{notice}; if that is wrong, name the encoding with --encoding")
