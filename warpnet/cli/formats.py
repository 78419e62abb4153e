"""Opens an input file, unpacks gzip, and says which format it has."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warpnet.errors import InputError

FORMATS = ("txt", "csv", "tsv", "jsonl", "json", "parquet")

_STANDARD_INPUT = 0
_SUFFIXES = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".tab": "tsv"}
_CHOICES = ", ".join(FORMATS)
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"
_TAR_MARK = slice(257, 262)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_SAVE_AS_CSV = "save the sheet as CSV (in Excel: File > Save As > CSV UTF-8), and give that file to --input"
_SAVE_AS_TABLE = "save its texts as Parquet, CSV or JSON lines"
_UNPACK = "unpack it first, or compress it with gzip instead"
_UNREADABLE = {
    b"PK\x03\x04": f"a zip archive or an Excel workbook; unpack it, or {_SAVE_AS_CSV}",
    b"\xd0\xcf\x11\xe0": f"an Excel or Word document; save it as plain text, or {_SAVE_AS_CSV}",
    b"BZh91AY&SY": f"compressed with bzip2; {_UNPACK}",
    b"\xfd7zXZ\0": f"compressed with xz; {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"compressed with Zstandard; {_UNPACK}",
    _PARQUET: "Parquet, which cannot be piped or gzipped; give the plain file to --input",
    b"ARROW1\0\0": f"an Arrow or Feather file; {_SAVE_AS_TABLE}",
    b"SQLite format 3\0": f"an SQLite database; {_SAVE_AS_TABLE}",
    b"\x93NUMPY": f"a NumPy array; {_SAVE_AS_TABLE}",
    b"%PDF-": "a PDF; extract its text first",
    b"{\\rtf": "rich text; save it as plain text",
}


@contextmanager
def open_input(path: str, name: str, chosen: str | None) -> Iterator[tuple[io.BufferedIOBase, str | None]]:
    """The unpacked bytes of a file, or of standard input for "-", and their format.

    That is the `chosen` one, or else the extension's, or None if there is no extension. Parquet is known by its bytes.
    """
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in _WORKBOOK_SUFFIXES and not chosen:
        raise InputError(f"{name} is a workbook; {_SAVE_AS_CSV}")
    with open(_STANDARD_INPUT if path == "-" else path, "rb", closefd=path != "-") as file:
        if file.seekable() and file.peek().startswith(_PARQUET):
            yield file, "parquet"
            return
        with unpacked(file, name) as stream:
            if suffix and not (chosen or suffix in _SUFFIXES):
                raise InputError(f"{name} has an unknown extension; say which it is with --format: {_CHOICES}")
            yield stream, chosen or _SUFFIXES.get(suffix)


@contextmanager
def unpacked(file: io.BufferedReader, name: str) -> Iterator[io.BufferedIOBase]:
    """`file`, through gzip if it is compressed. What is plainly not text is refused with its cure."""
    try:
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file
        head = stream.peek(_TAR_MARK.stop)
        for signature, problem in _UNREADABLE.items():
            if head.startswith(signature):
                raise InputError(f"{name} is {problem}")
        if head[_TAR_MARK] == b"ustar" and b"\0" in head:
            raise InputError(f"{name} is a tar archive; unpack it, and give one of its files to --input")
        yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged or unfinished gzip file ({error}); copy it again") from None
