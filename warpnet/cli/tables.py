"""Reads CSV and TSV as spreadsheets save them: the separator and the header are found from the column's name."""

import csv
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple

from warpnet.cli.columns import matches, mismatch
from warpnet.cli.lines import LONGEST_LINE, bad_line
from warpnet.errors import InputError, WarpNetWarning

_SAMPLE_LINES = 100
_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(f'"?sep=([{_DELIMITERS}])"?\n')
# A table of one column has no separator, and spreadsheets leave its commas or semicolons unquoted.
_NO_DELIMITER = "\x1f"

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Dialect:
    """What the user said about a table; the rest is found from the file."""

    delimiter: str | None = None
    header: bool = True
    quotes: bool = True
    skip: int = 0


class _Header(NamedTuple):
    """A row that could be the header. The first three fields rank it against other such rows."""

    fits_rows: bool
    width: int
    earliness: int
    names: list[str]
    delimiter: str


class Table:
    """The rows of one delimited file."""

    def __init__(self, lines: Iterator[str], name: str, dialect: Dialect, usual_delimiter: str) -> None:
        csv.field_size_limit(LONGEST_LINE)
        self._rest = islice(lines, dialect.skip, None)
        self._sample = list(islice(self._rest, _SAMPLE_LINES))
        if self._sample and (hint := _EXCEL_HINT.fullmatch(self._sample[0])):
            dialect = replace(dialect, delimiter=dialect.delimiter or hint[1], skip=dialect.skip + 1)
            del self._sample[0]
        self._name, self._dialect = name, dialect
        self._delimiters = dialect.delimiter or usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")

    def cells(self, wanted: Sequence[str | None]) -> Iterator[Row]:
        """The first line and the `wanted` cells of each row that is not blank. Reads the file, so call it once."""
        header = self._find_header(wanted[0]) if self._dialect.header else self._number_columns()
        header_line = -header.earliness
        lines = chain(self._sample, self._rest)
        rows = (row for row in self._rows(lines, header.delimiter, loose_above=header_line) if any(row[1]))
        places: list[int] = []
        doubts: set[str] = set()
        for line, cells in rows:
            if line <= header_line:
                if line < header_line:
                    message = f"{self._name}: the header is on line {header_line}; the lines above it are left out"
                    warnings.warn(message, WarpNetWarning, stacklevel=1)
                continue
            places = places or [self._place(header, name, header_line or line) for name in wanted]
            if any(cells[header.width :]) or len(cells) <= max(places):
                problem = f"{len(cells)} cell(s) in a table of {header.width} columns"
                raise bad_line(
                    self._name, line, f"{problem}; quote text that holds {header.delimiter!r} or line breaks"
                )
            if (doubt := _doubt(cells, header)) and doubt not in doubts:
                doubts.add(doubt)
                warnings.warn(f"{self._name}, line {line}, and perhaps others: {doubt}", WarpNetWarning, stacklevel=1)
            yield line, [cells[place] for place in places]

    def _place(self, header: _Header, wanted: str | None, line: int) -> int:
        found = matches(header.names, wanted)
        if header.names == ["1"] and wanted is None:
            return 0
        if len(found) != 1:
            raise bad_line(self._name, line, mismatch(header.names, wanted, "column"))
        return found[0]

    def _rows(self, lines: Iterable[str], delimiter: str, loose_above: float) -> Iterator[Row]:
        """Every row, blank ones too, with its first line's number and its cells trimmed.

        Lines above `loose_above` may be titles, whose quotes follow no rule.
        """
        latest = ""

        def remembered() -> Iterator[str]:
            nonlocal latest
            for line in lines:
                latest = line
                yield line

        quote = '"' if self._dialect.quotes else None
        reader = csv.reader(remembered(), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
        while True:
            before = reader.line_num
            line = self._dialect.skip + before + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                # Files without commas to protect are often written unquoted, with text such as: "No," she said.
                unquoted = delimiter in ("\t", _NO_DELIMITER)
                if not (unquoted or line < loose_above) or reader.line_num != before + 1:
                    problem = "a quoted cell does not end where it should; double the quotes inside it"
                    raise bad_line(self._name, line, f"{problem}, or pass --no-quotes if quotes are text") from None
                cells = latest.split(delimiter) if unquoted else [latest]
            yield line, [cell.strip() for cell in cells]

    def _sampled(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(InputError):  # the sample may end inside a cell, or the delimiter may be the wrong one
            for row in self._rows(self._sample, delimiter, loose_above=math.inf):
                rows.append(row)
        return rows

    def _find_header(self, wanted: str | None) -> _Header:
        found = [header for delimiter in self._delimiters for header in self._headers(delimiter, wanted)]
        if found:
            return max(found, key=lambda header: header[:3])
        rows = [row for row in self._sampled(self._steadiest_delimiter()) if any(row[1])]
        if not rows:  # the file is blank, or its first quote never ends
            return self._number_columns()._replace(delimiter=self._delimiters[0])
        line, names = max(rows[:5], key=lambda row: _extent(row[1]))
        later = next((number for number, cells in rows if matches(cells, wanted)), None)
        hint = f"--skip {later - 1} if line {later} is the header" if later else "--no-header if this line is data"
        raise bad_line(self._name, line, f"{mismatch(names, wanted, 'column')}, or pass {hint}")

    def _headers(self, delimiter: str, wanted: str | None) -> Iterator[_Header]:
        """Rows that name the column and have only titles above."""
        rows = self._sampled(delimiter)
        for place, (line, cells) in enumerate(rows):
            if matches(cells, wanted) and self._follows_titles(rows, place, delimiter):
                below = [len(row) == len(cells) for _, row in rows[place + 1 :] if any(row)]
                alone = len(cells) == 1 and not self._dialect.delimiter
                fits = alone or 2 * sum(below) > len(below)
                yield _Header(fits, len(cells), -line, cells, _NO_DELIMITER if alone else delimiter)

    def _follows_titles(self, rows: list[Row], place: int, delimiter: str) -> bool:
        """Whether every row above this one is narrower, a comment, a phrase or in a block set apart."""
        (line, names), above = rows[place], rows[:place]
        if any(any(first) and any(second) for (_, first), (_, second) in pairwise(rows)):
            above = list(takewhile(lambda row: any(row[1]), reversed(above)))
        else:  # blank lines are between all rows, so only another width sets one apart
            above = [row for row in above if len(row[1]) == len(names)]
        rivals = [number for number, cells in above if _extent(cells) >= _extent(names) and cells[0][:1] != "#"]
        if rivals and (len(rivals) > 1 if len(names) == 1 else self._is_phrase(line, delimiter)):
            return False  # the rows themselves look like phrases; above a lone column, one line may still be a title
        return all(self._is_phrase(number, delimiter) for number in rivals)

    def _is_phrase(self, line: int, delimiter: str) -> bool:
        """Whether a space follows each delimiter on the line, as people write them and spreadsheets do not."""
        text = self._sample[line - self._dialect.skip - 1]
        return text.count(delimiter) == text.count(f"{delimiter} ")

    def _steadiest_delimiter(self) -> str:
        """The delimiter that splits most rows into as many cells as each other."""

        def steady_rows(delimiter: str) -> int:
            widths = [len(cells) for _, cells in self._sampled(delimiter) if len(cells) > 1]
            return max(map(widths.count, widths), default=0)

        return max(self._delimiters, key=steady_rows)

    def _number_columns(self) -> _Header:
        delimiter = self._steadiest_delimiter()
        width = next((len(cells) for _, cells in self._sampled(delimiter) if any(cells)), 1)
        names = [str(number + 1) for number in range(width)]
        return _Header(True, width, 0, names, delimiter if width > 1 else _NO_DELIMITER)


def _doubt(cells: list[str], header: _Header) -> str | None:
    """How a row that can be read may still be other than was meant."""
    if len(cells) < _extent(header.names):
        return "fewer cells than the header has; if a text goes on in the next line, quote it"
    if header.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
        return "a quoted cell holds tabs and line breaks; if those are rows whose quotes are text, pass --no-quotes"
    return None


def _extent(cells: list[str]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((place + 1 for place, cell in enumerate(cells) if cell), default=0)
