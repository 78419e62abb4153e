"""Writes results as they come. A file appears under its name only once it is whole."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from warpnet.errors import InputError

# JSON allows these inside strings, but many readers, Python's splitlines among them, end a line at them.
_LINE_ENDS = (("\x85", "\\u0085"), ("\u2028", "\\u2028"), ("\u2029", "\\u2029"))
_encode = json.JSONEncoder(ensure_ascii=False).encode


@contextmanager
def open_output(name: str | None) -> Iterator[BinaryIO]:
    """Standard output for None or "-"; otherwise a hidden file that replaces `name` if the block succeeds."""
    if name is None or name == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    path = Path(os.path.realpath(name))
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f"cannot write {name}: it is read-only or not a regular file; choose another name")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {name}: there is no folder {path.parent}; create it first")
    partial = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)) and error.errno:
            error.filename = name
        raise
    finally:
        partial.unlink(missing_ok=True)


def json_line(fields: dict[str, Any]) -> bytes:
    """`fields` as one line of UTF-8."""
    line = _encode(fields)
    if not line.isascii():
        for character, escape in _LINE_ENDS:
            line = line.replace(character, escape)
    return line.encode("utf-8", "backslashreplace") + b"\n"


def vector_line(fields: dict[str, Any], vector: NDArray[np.float32]) -> bytes:
    """`fields` and an "embedding" as one line. Nine digits give every float32 back exactly."""
    numbers = (b"%.9g, " * len(vector) % tuple(vector.tolist()))[:-2]
    return b'%s, "embedding": [%s]}\n' % (json_line(fields)[:-2], numbers)


class NpyWriter:
    """Grows a float32 matrix in a .npy file. NumPy pads the header so that the row count can be rewritten."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file, self._rows, self._width = file, 0, width
        self.append(np.empty((0, width), np.float32))

    def append(self, rows: NDArray[np.float32]) -> None:
        """Adds `rows` at the end."""
        self._rows += len(rows)
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._width)}
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(rows, "<f4").data)
