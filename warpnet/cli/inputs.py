"""A command's inputs, from its arguments or streamed from a file, each knowing where it came from."""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from warpnet.cli.columns import matches, mismatch
from warpnet.cli.lines import bad_line, read_lines
from warpnet.cli.tables import Dialect, Table
from warpnet.errors import InputError, WarpNetWarning

FORMATS = ("txt", "csv", "tsv", "jsonl")
_STANDARD_INPUT = 0
_SUFFIXES = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".tab": "tsv"}


class Record(NamedTuple):
    """One input. `line` is None for an argument, and `pair` and `id` are None unless their columns were named."""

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

    @property
    def name(self) -> str:
        """How a message names the file."""
        return "standard input" if self.path == "-" else self.path

    def where(self, record: Record) -> str:
        """An input as the subject of a message."""
        return f"{self.name}, line {record.line}: the input"

    def check(self) -> int | None:
        """Reads a file through, so that a bad line is refused before the work starts, and counts its inputs.

        A pipe can be read only once, and gives None.
        """
        return None if self._is_pipe() else sum(1 for _ in self)

    def __iter__(self) -> Iterator[Record]:
        columns = {"text": self.column}
        columns |= {field: name for field, name in (("pair", self.pair_column), ("id", self.id_column)) if name}
        empty, first_empty, position = 0, 0, -1
        with open(_STANDARD_INPUT if self.path == "-" else self.path, "rb", closefd=self.path != "-") as stream:
            rows = self._rows(read_lines(stream, self.name, self.encoding), columns)
            for position, (line, values) in enumerate(rows):
                if not values[0]:
                    empty, first_empty = empty + 1, first_empty or line
                if len(values) == 1:
                    yield Record(position, line, values[0])
                else:
                    yield Record(position, line, **dict(zip(columns, values, strict=True)))
        if position < 0:
            warnings.warn(f"{self.name} holds no inputs", WarpNetWarning, stacklevel=1)
        if empty:
            message = f"{self.name}: {empty:,} row(s) have no text, the first on line {first_empty}; each is run as ''"
            warnings.warn(message, WarpNetWarning, stacklevel=1)

    def _is_pipe(self) -> bool:
        path = Path(self.path)
        return self.path == "-" or path.is_fifo() or path.is_char_device() or self.path.startswith("/dev/")

    def _format(self) -> str:
        suffix = Path(self.path).suffix.lower()
        if found := self.format or _SUFFIXES.get(suffix):
            return found
        if not suffix and self.column is None:
            return "txt"
        raise InputError(f"{self.name} does not end in .txt, .csv, .tsv or .jsonl; say which it is with --format")

    def _rows(self, lines: Iterator[str], columns: dict[str, str | None]) -> Iterator[tuple[int, list[Any]]]:
        format = self._format()
        if format in ("csv", "tsv") or (format == "txt" and any(columns.values())):
            # Excel's "Text" formats are tables separated by tabs, under the name .txt.
            return Table(lines, self.name, self.dialect, "," if format == "csv" else "\t").cells([*columns.values()])
        numbered = islice(enumerate(map(str.strip, lines), 1), self.dialect.skip, None)
        if format == "txt":
            return ((line, [text]) for line, text in numbered if text)
        return ((line, self._json_values(text, line, columns)) for line, text in numbered if text)

    def _json_values(self, text: str, line: int, columns: dict[str, str | None]) -> list[Any]:
        try:
            row = json.loads(text, strict=False, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            raise bad_line(self.name, line, f"not JSON ({reason}); write one object or string on each line") from None
        if isinstance(row, str):
            row = {"text": row}
        if not isinstance(row, dict):
            raise bad_line(self.name, line, f"expected a JSON object or string on each line, got {text[:40]}")
        keys, values = list(row), []
        for field, wanted in columns.items():
            found = matches(keys, wanted)
            if len(found) != 1:
                raise bad_line(self.name, line, mismatch(keys, wanted, "key"))
            key = keys[found[0]]
            value = "" if row[key] is None and field != "id" else row[key]
            if field != "id" and not isinstance(value, str):
                raise bad_line(self.name, line, f"{key!r} must be a string, got {json.dumps(value)[:40]}")
            values.append(value)
        return values


Source = Arguments | InputFile
