"""Reads the rows of a CSV or TSV file as spreadsheets and data frames save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from warpnet.cli.columns import Column, place_of
from warpnet.cli.console import warn
from warpnet.cli.decoding import LONGEST_LINE, bad_line
from warpnet.cli.header import DELIMITERS, Dialect, Header, find_header, is_blank, number_columns

_SAMPLE_LINES = 100
_EXCEL_HINT = re.compile(f'"?sep=([{DELIMITERS}])"?\n')
# A table of one column has no delimiter, and spreadsheets leave its commas or semicolons unquoted.
_NO_DELIMITER = "\x1f"
# R's write.table puts a name before each row, and none for that column in the header.
_ROW_NAME = re.compile(r'"[^"]*"[,;\t| ]"|\d+\t')

Row = tuple[int, list[str]]


def read_table(
    lines: Iterator[str], name: str, dialect: Dialect, usual_delimiter: str, columns: Sequence[Column]
) -> Iterator[Row]:
    """The line on which each row starts, and the row's cells in `columns`. Blank rows are left out."""
    csv.field_size_limit(LONGEST_LINE)
    sample = list(islice(lines, dialect.skip, dialect.skip + _SAMPLE_LINES))
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        dialect = replace(dialect, delimiter=dialect.delimiter or hint[1], skip=dialect.skip + 1)
        del sample[0]
    delimiters = dialect.delimiter or usual_delimiter + DELIMITERS.replace(usual_delimiter, "")
    if not dialect.header:
        header = number_columns(sample, delimiters, dialect)
    elif not is_blank("".join(sample), delimiters):
        header = find_header(sample, delimiters, dialect, columns[0], name)
    elif all(is_blank(line, delimiters) for line in lines):
        return
    else:
        raise bad_line(name, dialect.skip + 1, f"{_SAMPLE_LINES} blank lines and no header; pass over them with --skip")
    if len(header.names) == 1 and not dialect.delimiter:
        header = header._replace(delimiter=_NO_DELIMITER)

    start = dialect.skip + header.start + 1
    if header.names == ["1"]:  # the only column needs no name
        columns = [column if isinstance(column, str) else "1" for column in columns]
    places = [place_of(header.names, column, "column", f"{name}, line {start}") for column in columns]
    if not is_blank("".join(sample[: header.start]), delimiters):
        warn(f"{name}: the header is on line {start}; the lines above it are left out")
    rows = _rows(chain(sample[header.start :], lines), start, header.delimiter, dialect, name)
    if dialect.header:
        next(rows)
    for line, cells in _checked(rows, header, dialect.header, max(places), name):
        yield line, [cells[place] for place in places]


def _rows(
    lines: Iterable[str], start: int, delimiter: str, dialect: Dialect, name: str
) -> Iterator[tuple[int, list[str], bool]]:
    """Each row's first line, its cells, and whether it is blank."""
    pending: list[str] = []  # the lines of the row being read

    def remembered() -> Iterator[str]:
        for line in lines:
            pending.append(line)
            yield line

    source = remembered()
    reader = dialect.read(source, delimiter, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # Files without commas to protect are often written unquoted, with text such as: "No," she said.
            if delimiter not in ("\t", _NO_DELIMITER) or len(pending) > 1:
                problem = "a quoted cell does not end where it should; double the quotes inside it"
                raise bad_line(name, start, f"{problem}, or pass --no-quotes if quotes are text") from None
            cells = [cell.strip() for cell in pending[0].split(delimiter)]
            reader = dialect.read(source, delimiter, strict=True)
        yield start, cells, not any(cells) and '"' not in pending[0]
        start += len(pending)
        pending.clear()


def _checked(
    rows: Iterable[tuple[int, list[str], bool]], header: Header, has_header: bool, last_place: int, name: str
) -> Iterator[Row]:
    """The rows that are not blank. Each kind of doubt is announced once, at its first row."""
    doubts: set[str] = set()

    def doubt(line: int, problem: str) -> None:
        if problem not in doubts:
            doubts.add(problem)
            warn(f"{name}, line {line}, and perhaps others: {problem}")

    width = len(header.names)
    named = max((place + 1 for place, column in enumerate(header.names) if column), default=0)
    empty_row = None
    for line, cells, blank in rows:
        if blank:
            if width == 1 or len(cells) == width:  # which is also how a row of missing values can be written
                empty_row = empty_row or line
            continue
        if any(cells[width:]) or len(cells) <= last_place:
            problem = f"{len(cells)} cell(s) in a table of {width} columns"
            raise bad_line(name, line, f"{problem}; quote text that holds {header.delimiter!r} or line breaks")
        if empty_row:
            doubt(empty_row, 'an empty row is left out, so later rows move up; write "" in it to keep its place')
        if has_header and cells == header.names:
            doubt(line, "the header comes again, as in files that were joined, and is run as a row; delete it")
        if header.delimiter == _NO_DELIMITER and _ROW_NAME.match(cells[0]):
            doubt(line, "a row's name seems to come before the text, and is run with it; give that column a name too")
        if len(cells) < named:
            doubt(line, "fewer cells than the header has; if a text goes on in the next line, quote it")
        if header.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            doubt(line, "a quoted cell holds tabs and line breaks; if those are rows with quotes, pass --no-quotes")
        yield line, cells
