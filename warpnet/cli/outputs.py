"""Writes results as they come. A file appears under its name only once it is whole."""

import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from warpnet.errors import InputError

# JSON allows these inside strings, but a terminal obeys the controls, and many readers end a line at the last two.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode  # an id from Parquet may be a date or a decimal


class _Replacement:
    """A hidden file that is to take the place of `name`."""

    def __init__(self, name: str) -> None:
        self.path = Path(os.path.realpath(name))
        if self.path.exists() and not (self.path.is_file() and os.access(self.path, os.W_OK)):
            raise InputError(f"cannot write {name}: it is read-only or not a regular file; choose another name")
        if not self.path.parent.is_dir():
            raise InputError(f"cannot write {name}: there is no folder {self.path.parent}; create it first")
        hidden = f".{self.path.name[:48]}.{secrets.token_hex(4)}"
        self.partial = self.path.with_name(f"{hidden}.partial")
        self.previous = self.path.with_name(f"{hidden}.previous")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The hidden file, which is on the disk once the block has succeeded."""
        with self.partial.open("xb") as file:
            if self.path.exists():
                shutil.copymode(self.path, self.partial)
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_outputs(*names: str) -> Iterator[list[BinaryIO]]:
    """A stream for each name, where "-" is standard output. At the block's end all the files change, or none."""
    replacements = {name: _Replacement(name) for name in names if name != "-"}
    try:
        with ExitStack() as stack:
            files = {name: stack.enter_context(each.open()) for name, each in replacements.items()}
            yield [files.get(name, sys.stdout.buffer) for name in names]
            sys.stdout.buffer.flush()
        _put_in_place(list(replacements.values()))
    except OSError as error:
        # A failed write names no file, and a hidden name would mean nothing to the user.
        hidden = {str(each.partial): name for name, each in replacements.items()}
        if error.errno and error.filename is None:
            error.filename = " or ".join("standard output" if name == "-" else name for name in names)
        elif error.filename in hidden:
            error.filename = hidden[error.filename]
        raise
    finally:
        for each in replacements.values():
            each.partial.unlink(missing_ok=True)


def _put_in_place(replacements: list[_Replacement]) -> None:
    """One rename is atomic. Of several, the old files first move aside, so that no old one stands beside a new one."""
    try:
        for each in replacements:
            if len(replacements) > 1 and each.path.exists():
                each.path.replace(each.previous)
        for each in replacements:
            each.partial.replace(each.path)
    except BaseException:
        for each in replacements:
            if each.previous.exists():
                each.previous.replace(each.path)
            elif len(replacements) > 1 and not each.partial.exists():
                each.path.unlink()
        raise
    for each in replacements:
        each.previous.unlink(missing_ok=True)


def json_line(fields: dict[str, Any]) -> bytes:
    """`fields` as one line of UTF-8."""
    line = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", _encode(fields))
    return line.encode("utf-8", "backslashreplace") + b"\n"


def vector_line(fields: dict[str, Any], vector: NDArray[np.float32]) -> bytes:
    """`fields` and an "embedding" as one line. Nine digits give every float32 back exactly."""
    return b'%s, "embedding": %s}\n' % (json_line(fields)[:-2], _listed(vector))


def _listed(array: NDArray[np.float32]) -> bytes:
    if array.ndim > 1:
        return b"[%s]" % b", ".join(map(_listed, array))
    return b"[%s]" % (b"%.9g, " * len(array) % tuple(array.tolist()))[:-2]


class NpyWriter:
    """Grows a float32 matrix in a .npy file. NumPy pads the header so that the row count can be rewritten."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file = file
        self._rows = 0
        self._width = width
        self.append(np.empty((0, width), np.float32))

    def append(self, rows: NDArray[np.float32]) -> None:
        """Adds `rows` at the end."""
        self._rows += len(rows)
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._width)}
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(rows, "<f4").data)
