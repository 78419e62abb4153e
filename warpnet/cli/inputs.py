"""A command's inputs, from its arguments or streamed from a file, each knowing where it came from."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from warpnet.cli.columns import TEXT_NAMES, Column, place_of
from warpnet.cli.console import warn
from warpnet.cli.decoding import read_text, split_lines
from warpnet.cli.formats import open_input
from warpnet.cli.header import Dialect, looks_like_table
from warpnet.cli.json_rows import JsonReader, read_json_lines
from warpnet.cli.parquet import read_parquet
from warpnet.cli.tables import read_table
from warpnet.errors import InputError

_LINES_TO_JUDGE = 5  # of a plain text, for whether it is really a table
_LAYOUTS = "write one object for each row, as an array (--format json) or one on each line (--format jsonl)"

Row = tuple[int | None, list[Any]]
"""The line on which a row starts, and its value in each of the columns asked for."""


class Record(NamedTuple):
    """One input. An argument or a Parquet row has no `line`. `pair` and `id` are None unless a column gives them."""

    position: int
    line: int | None
    text: str
    pair: str | None = None
    id: Any = None

    def fields(self) -> dict[str, Any]:
        """What ties an output row to this input."""
        fields = {"index": self.position, "line": self.line, "id": self.id, "input": self.text, "pair": self.pair}
        return {key: value for key, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Arguments:
    """Inputs typed on the command line."""

    texts: Sequence[str]

    def __iter__(self) -> Iterator[Record]:
        return (Record(position, None, text) for position, text in enumerate(self.texts))

    def check(self) -> int | None:
        """The number of inputs."""
        return len(self.texts)

    def where(self, record: Record) -> str:
        """An input as the subject of a message."""
        return f"input {record.position + 1} of {len(self.texts)}"


@dataclass(frozen=True)
class InputFile:
    """Inputs in a file, or on standard input if `path` is "-". None leaves a setting to the file."""

    path: str
    format: str | None = None
    encoding: str | None = None
    column: str | None = None
    pair_column: str | None = None
    id_column: str | None = None
    dialect: Dialect = Dialect()  # noqa: RUF009
    usual_names: tuple[str, ...] = TEXT_NAMES

    @property
    def name(self) -> str:
        """How a message names the file."""
        return "standard input" if self.path == "-" else self.path

    def where(self, record: Record) -> str:
        """An input as the subject of a message."""
        return f"{self._locate(record.line, record.position)}: the input"

    def check(self) -> int | None:
        """Reads a file through, so that a bad line is refused before the work starts, and counts its inputs.

        A pipe can be read only once, and gives None.
        """
        return None if self._is_pipe() else sum(1 for _ in self)

    def __iter__(self) -> Iterator[Record]:
        columns: dict[str, Column] = {"text": self.usual_names if self.column is None else self.column}
        columns |= {field: name for field, name in (("pair", self.pair_column), ("id", self.id_column)) if name}
        position = -1
        empty_count, first_empty = 0, ""
        for position, (line, values) in enumerate(self._rows(columns)):
            if not values[0]:
                empty_count += 1
                first_empty = first_empty or (f"line {line}" if line else f"row {position + 1}")
            if len(values) == 1:
                yield Record(position, line, values[0])
            else:
                yield Record(position, line, **dict(zip(columns, values, strict=True)))
        if position < 0:
            warn(f"{self.name} holds no inputs")
        if empty_count:
            warn(f"{self.name}: {empty_count:,} row(s) have no text, the first on {first_empty}; each is run as ''")

    def _is_pipe(self) -> bool:
        path = Path(self.path)
        return self.path == "-" or path.is_fifo() or path.is_char_device() or self.path.startswith("/dev/")

    def _locate(self, line: int | None, position: int) -> str:
        """A row's place, for a message. A JSON array may be all on one line, and Parquet has none."""
        if line is None:
            return f"{self.name}, row {position + 1}"
        if line <= position:  # so rows share lines
            return f"{self.name}, line {line}, item {position + 1}"
        return f"{self.name}, line {line}"

    def _rows(self, columns: dict[str, Column]) -> Iterator[Row]:
        wanted = list(columns.values())
        with open_input(self.path, self.name, self.format) as (stream, format):
            if format is None and self.column is not None:
                raise InputError(f"{self.name} has no extension; to read its columns, say which it is with --format")
            if format in ("json", "parquet") and self.dialect.skip:
                raise InputError(f"--skip counts lines, so it cannot apply to {self.name}, which is read as {format}")
            blocks = read_text(stream, self.name, self.encoding)
            lines = split_lines(blocks, self.name)
            if format == "parquet":
                yield from self._values(((None, row) for row in read_parquet(stream, self.name, wanted)), columns)
            elif format == "json":
                yield from self._values(iter(JsonReader(blocks, self.name)), columns)
            elif format == "jsonl":
                yield from self._values(read_json_lines(self._numbered(lines), self.name), columns)
            elif format == "csv":
                yield from read_table(lines, self.name, self.dialect, ",", wanted)
            elif format == "tsv" or self.column or len(wanted) > 1:
                # Excel's "Text" formats are tables with tabs, named .txt.
                yield from read_table(lines, self.name, self.dialect, "\t", wanted)
            else:
                yield from self._plain_lines(self._numbered(lines))

    def _numbered(self, lines: Iterator[str]) -> Iterator[tuple[int, str]]:
        """The trimmed lines that are neither skipped nor blank, with their numbers."""
        numbered = islice(enumerate(map(str.strip, lines), 1), self.dialect.skip, None)
        return ((line, text) for line, text in numbered if text)

    def _plain_lines(self, lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
        first = list(islice(lines, _LINES_TO_JUDGE))
        if first and not self.format and (likely := _likely_format([text for _, text in first], self.usual_names)):
            warn(
                f"{self.name} looks like {'JSON' if likely == 'json' else 'a table'}, but each whole line is run as a "
                f"text; pass --format {likely} to read one column, or --format txt if this is what you want"
            )
        return ((line, [text]) for line, text in chain(first, lines))

    def _values(self, rows: Iterator[tuple[int | None, Any]], columns: dict[str, Column]) -> Iterator[Row]:
        """The `columns` of JSON or Parquet rows. A null text is the empty text, and an id may be any value."""
        for position, (line, row) in enumerate(rows):
            where = self._locate(line, position)
            if row is None or isinstance(row, str):
                row = {"text": row}
            if not isinstance(row, dict):
                raise InputError(f"{where}: expected a JSON object or string, got {_shown(row)}; {_LAYOUTS}")
            keys, values = list(row), []
            for field, wanted in columns.items():
                key = keys[place_of(keys, wanted, "key", where)]
                value = "" if row[key] is None and field != "id" else row[key]
                if field != "id" and not isinstance(value, str):
                    cure = f"; {_LAYOUTS}" if line and isinstance(value, dict | list) else ""
                    raise InputError(f"{where}: {key!r} must be a string, got {_shown(value)}{cure}")
                values.append(value)
            yield line, values


Source = Arguments | InputFile


def warn_of_file_names(texts: Sequence[str], cure: str) -> None:
    """Warns once if texts typed as arguments are the names of files, whose contents were probably meant."""
    if names := [text for text in texts if os.path.isfile(text)]:
        others = f", and so are {len(names) - 1:,} more" if len(names) > 1 else ""
        warn(f"{names[0]!r} is a file's name{others}, but the name itself is run as a text; {cure}")


def _likely_format(lines: list[str], usual_names: tuple[str, ...]) -> str | None:
    """The format that the first lines of a plain text look like, if any."""
    if re.match(r'\{\s*"|\[\s*(\{\s*)?"|[\[{]$', lines[0]):
        return "json"
    return "csv" if looks_like_table(lines, usual_names) else None


def _shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
