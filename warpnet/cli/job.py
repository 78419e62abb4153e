"""Feeds a command's inputs to a model in chunks, so that memory does not grow with the input."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from warpnet.cli.columns import TEXT_NAMES
from warpnet.cli.console import progress_bar
from warpnet.cli.header import Dialect
from warpnet.cli.inputs import Arguments, InputFile, Record, Source
from warpnet.errors import WarpNetError

Result = TypeVar("Result")

# A GPU's pipeline drains at the end of each chunk, so its chunks are long. A CPU's are short to keep progress moving.
GPU_CHUNK, CPU_CHUNK = 32768, 512
CHUNK_CHARACTERS = 16 << 20


class Job:
    """A command's inputs. Making one reads enough of them to refuse a bad file before a model is loaded."""

    def __init__(self, source: Source, progress: bool | None) -> None:
        self._source = source
        self._progress = progress
        self._total = self._source.check()
        records = iter(self._source)
        self.first = next(records, None)
        self._records = chain([self.first] if self.first else [], records)

    def run(self, size: int, work: Callable[[list[Record]], Result]) -> Iterator[tuple[list[Record], Result]]:
        """Each chunk of up to `size` inputs with the result of `work` on it."""
        with progress_bar(self._total, self._progress) as advance:
            while chunk := _take(self._records, size):
                try:
                    result = work(chunk)
                except WarpNetError as error:
                    raise self._located(error, chunk) from None
                yield chunk, result
                advance(len(chunk))

    def _located(self, error: WarpNetError, chunk: list[Record]) -> WarpNetError:
        """`error`, naming the input's line rather than its place in the chunk."""
        if not (hasattr(error, "index") and hasattr(error, "reason")):
            return error
        return WarpNetError(f"{self._source.where(chunk[error.index])} {error.reason}")


def _take(records: Iterable[Record], size: int) -> list[Record]:
    chunk, characters = [], 0
    for record in islice(records, size):
        chunk.append(record)
        characters += len(record.text) + len(record.pair or "")
        if characters >= CHUNK_CHARACTERS:
            break
    return chunk


def source_of(options: argparse.Namespace, usual_names: tuple[str, ...] = TEXT_NAMES) -> Source:
    """The texts typed as arguments, or else the input file, or else what is piped in."""
    if options.texts:
        for name in ("input", "column", "id_column", "pair_column"):
            if getattr(options, name) is not None:
                options.parser.error(f"--{name.replace('_', '-')} reads a file, so it cannot go with inputs typed here")
        return Arguments(options.texts)
    if options.input is None and (sys.stdin is None or sys.stdin.isatty()):
        options.parser.error("no inputs: type them as arguments, or name a file with --input")
    return input_file(options, usual_names)


def input_file(options: argparse.Namespace, usual_names: tuple[str, ...]) -> InputFile:
    """The file that the options describe. Without `--column`, its column has one of `usual_names`."""
    return InputFile(
        "-" if options.input is None else options.input,
        options.format,
        options.encoding,
        options.column,
        options.pair_column,
        options.id_column,
        Dialect(options.delimiter, not options.no_header, not options.no_quotes, options.skip),
        usual_names,
    )
