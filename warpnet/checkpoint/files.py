"""Opens a checkpoint's files, which may be missing, damaged, saved on Windows or hostile."""

import codecs
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from warpnet.errors import CheckpointError, MissingFileError

MAX_JSON_BYTES = 32 << 20  # parsed JSON can take 30 times its size
MAX_TEXT_BYTES = 256 << 20
MAX_JSON_DEPTH = 100

_LFS_POINTER = b"version https://git-lfs"
_LAST_WORD = re.compile(r"[\w.+\\-]*\s*")


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """A regular file that holds more than a Git LFS pointer, and its size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` beside it")
            file.seek(0)
            yield file, status.st_size
    except (FileNotFoundError, NotADirectoryError):
        cause = "is a link to a file that is gone" if os.path.islink(path) else "does not exist"
        raise MissingFileError(f"{path} {cause}; check the path, or download the model again") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8 or UTF-16 file, without any byte-order mark and with CRLF as LF."""
    with opened(path) as (file, size):
        if size > limit:
            raise CheckpointError(f"{path} has {size:,} bytes, but such a file may have at most {limit:,}")
        data = file.read()
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[:2].count(0) == 1:  # JSON and vocabularies start with ASCII, whose other byte in UTF-16 is zero
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if error.reason in ("unexpected end of data", "truncated data"):
            raise CheckpointError(f"{path} is cut short inside a character; download or save it again") from None
        raise CheckpointError(f"{path} is neither UTF-8 nor UTF-16 at byte {error.start}; save it as UTF-8") from None
    return text.replace("\r\n", "\n")


def parse_json(text: str, source: str) -> Any:
    """The value of JSON `text`, which errors call `source`."""
    if not text.strip():
        raise CheckpointError(f"{source} is empty; download or save it again")
    too_deep = CheckpointError(f"{source} nests JSON more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text)
        if "\\ud" in text or "\\uD" in text:  # JSON can spell half a character, which no tokenizer takes
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        cause = "cut short, so it is not" if _ends_early(text, error) else "not"
        raise CheckpointError(f"{source} is {cause} valid JSON ({error}); repair it or download it again") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [item for container in containers for item in container]
    raise too_deep


def _ends_early(text: str, error: ValueError) -> bool:
    """Whether parsing stopped only at the end of the text, or in a last string or word that has no end."""
    if not isinstance(error, json.JSONDecodeError) or not error.pos or error.msg == "Extra data":
        return False
    return error.msg.startswith("Unterminated string") or bool(_LAST_WORD.fullmatch(text, error.pos))


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    return parse_json(read_text(path, MAX_JSON_BYTES), str(path))


def relative_name(name: object, source: object) -> str:
    """`name`, which `source` gave, if it stays inside a folder on every system.

    Only the spelling is judged, because the files of a cached model are links to elsewhere.
    """
    if isinstance(name, str) and name.isprintable() and len(name) < 256:
        path = PureWindowsPath(name)
        if not path.anchor and ".." not in path.parts:
            return "/".join(path.parts)
    raise CheckpointError(f"{source} names {name!r:.200}, which is not a path inside the model's folder")
