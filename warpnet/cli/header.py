"""Finds a table's header and delimiter in its first lines. docs/cli.md states the rule."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile, zip_longest
from typing import NamedTuple

from warpnet.cli.columns import Column, matches, mismatch
from warpnet.cli.decoding import bad_line

DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Dialect:
    """What the user said about a table; the rest is found from the file."""

    delimiter: str | None = None
    header: bool = True
    quotes: bool = True
    skip: int = 0

    def read(self, lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
        """The trimmed cells of each row. Unless `strict`, stray quotes are read as text."""
        quote = '"' if self.quotes else None
        for cells in csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict):
            yield [cell.strip() for cell in cells]


class Header(NamedTuple):
    """The columns' names, and the index of the sample's line on which they start."""

    names: list[str]
    delimiter: str
    start: int


def find_header(sample: Sequence[str], delimiters: str, dialect: Dialect, column: Column, name: str) -> Header:
    """The first line that names `column`. It is refused if the lines above it look like rows rather than titles."""

    def split(start: int) -> Header:
        ways = [Header(next(dialect.read(sample[start:], each)), each, start) for each in delimiters]
        return max(ways, key=lambda row: (bool(matches(row.names, column)), len(row.names)))

    def width(row: Header) -> int:
        return _width(sample[row.start], row.delimiter)

    rows = [split(start) for start, line in enumerate(sample) if not is_blank(line, delimiters)]
    hint = "--no-header if this line is data"
    for row, following in zip_longest(rows, rows[1:]):
        if not matches(row.names, column):
            continue
        if following and matches(following.names, column) and width(row) == 1 < width(following):
            continue  # a title that happens to be the column's name
        if _has_only_titles_above(sample, row):
            return row
        above = dialect.skip + row.start
        hint = f"--skip {above} if line {above + 1} is the header"
        break
    widest = max(rows[:5], key=width)
    problem = mismatch(widest.names, column, "column")
    raise bad_line(name, dialect.skip + widest.start + 1, f"{problem}, or pass {hint}")


def number_columns(sample: Sequence[str], delimiters: str, dialect: Dialect) -> Header:
    """The columns 1, 2, ... of a table without a header. Its delimiter gives the most rows the same width."""
    widths = {each: [len(cells) for cells in dialect.read(sample, each) if any(cells)] for each in delimiters}

    def rows_alike(delimiter: str) -> int:
        return max(Counter(width for width in widths[delimiter] if width > 1).values(), default=0)

    delimiter = max(delimiters, key=rows_alike)
    width = next(iter(widths[delimiter]), 1)
    return Header([str(number + 1) for number in range(width)], delimiter, 0)


def looks_like_table(lines: Sequence[str], usual_names: tuple[str, ...]) -> bool:
    """Whether the first lines of a plain text have a usual column's name in a header, or all have several cells."""
    rows = [re.split(f"[{DELIMITERS}](?! )", line.replace('"', "")) for line in lines]
    has_header = any(matches(cells, usual_names) for cells in rows if cells is rows[0] or len(cells) > 1)
    spaced = [re.split(f"[{DELIMITERS}]", line) for line in lines]  # as in "id, text"
    has_header |= bool(matches(spaced[0], usual_names)) and all(len(cells) >= len(spaced[0]) for cells in spaced)
    return len(rows) > 1 and (has_header or all(len(cells) > 1 for cells in rows))


def is_blank(line: str, delimiters: str) -> bool:
    """Whether a line has only delimiters and spaces. A quoted empty cell, `""`, is a value."""
    return not line.strip(f"{delimiters} \t\n\xa0")


def _has_only_titles_above(sample: Sequence[str], header: Header) -> bool:
    """A title has fewer cells than the header, starts with #, or is set apart from the header by a blank line."""
    filled = [not is_blank(line, header.delimiter) for line in sample]
    above: Iterable[int] = reversed(range(header.start))
    is_double_spaced = not any(first and second for first, second in pairwise(filled))
    if not is_double_spaced:
        above = takewhile(lambda index: filled[index], above)
    lines = [sample[index] for index in above if filled[index] and not sample[index].startswith("#")]
    if is_double_spaced and len(header.names) > 1:  # a line too wide for this table is still set apart from it
        lines = [line for line in lines if _width(line, header.delimiter) <= len(header.names)]
    if not any(header.names[1:]):
        return len(lines) <= 1  # nothing is narrower than one column, so one line is taken as its title
    width = _width(sample[header.start], header.delimiter)
    if width == 1:  # this file puts a space after each delimiter
        trimmed = (line.rstrip(f"{header.delimiter} \t\n") for line in lines)
        return all(line.count(header.delimiter) + 1 < len(header.names) for line in trimmed)
    return all(_width(line, header.delimiter) < width for line in lines)


def _width(line: str, delimiter: str) -> int:
    """The cells of a line, up to its last filled one. A delimiter in quotes, or before a space, is punctuation."""
    unquoted = re.sub('"[^"]*"', '""', line).rstrip(f"{delimiter} \t\n")
    return 1 + unquoted.count(delimiter) - unquoted.count(f"{delimiter} ")
