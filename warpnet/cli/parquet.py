"""Reads chosen columns of a Parquet file through pyarrow, a batch of rows at a time."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

from warpnet.cli.columns import Column, place_of
from warpnet.errors import InputError, UnsupportedError

_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a whole row group's column at once


def read_parquet(file: io.BufferedIOBase, name: str, columns: Sequence[Column]) -> Iterator[dict[str, Any]]:
    """Each row's values in `columns`, by the file's names for them."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise UnsupportedError(f"{name} is Parquet, which needs pyarrow; run: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        chosen = dict.fromkeys(names[place_of(names, column, "column", name)] for column in columns)
        for batch in table.iter_batches(_BATCH_ROWS, columns=list(chosen), use_threads=False):
            for row in batch.to_pylist():
                yield {column: _as_in_json(value) for column, value in row.items()}
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {str(error).strip()}") from None


def _as_in_json(value: object) -> object:
    """JSON has no NaN, which stands for a missing value in a data frame."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
