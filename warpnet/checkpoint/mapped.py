"""Safetensors files as read-only views of mapped memory.

A file is an 8-byte length, a JSON header of that length, then the tensors' bytes with no gap or overlap. The
`safetensors` package copies each tensor that it reads, and cannot say why a file is damaged.
"""

import math
import mmap
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from warpnet.checkpoint.files import MAX_JSON_BYTES, opened, parse_json
from warpnet.core.dtypes import NUMPY, Array
from warpnet.errors import CheckpointError, UnsupportedError

STORED_DTYPES = {
    "BF16": "bfloat16",
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_FP8_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_MAX_AXES = 32
_MAPPED_AT_ONCE = 1 << 21  # reading one byte can map this much of a file
_PICKLE_SIGNS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # PyTorch's zip format and its older one


class _Entry(NamedTuple):
    start: int
    stop: int
    name: str
    dtype: np.dtype[Any]
    shape: list[int]


def map_file(path: Path, *, fp8: bool = False) -> dict[str, Array]:
    """Every tensor in the file, where `fp8` allows 8-bit floats. A view may be misaligned; see `dtypes.convert`."""
    with opened(path) as (file, size):
        header = _read_header(file, size, path)
        base = file.tell()
        entries = [_entry(name, fields, path, fp8) for name, fields in header.items() if name != "__metadata__"]
        _check_coverage(entries, base, size, path)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        entry.name: np.frombuffer(memory, entry.dtype, math.prod(entry.shape), base + entry.start).reshape(entry.shape)
        for entry in entries
    }


def read_metadata(path: Path) -> object:
    """The free-form part of the file's header."""
    with opened(path) as (file, size):
        return _read_header(file, size, path).get("__metadata__") or {}


def release(array: Array) -> None:
    """Drop from this process the pages around a contiguous view of a mapped file. Reading brings them back."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and array.size and hasattr(mmap, "MADV_DONTNEED"):
        start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        first, stop = start - start % _MAPPED_AT_ONCE, start + array.nbytes
        with suppress(OSError):  # locked memory, for one, stays
            owner.madvise(mmap.MADV_DONTNEED, first, stop + -stop % _MAPPED_AT_ONCE - first)


def unmapped_if_small(array: Array) -> Array:
    """A copy of a small view of a mapped file, since reading the view would map in its larger neighbours too."""
    if array.flags.writeable or array.nbytes > _MAPPED_AT_ONCE:
        return array
    copy = array.copy()
    release(array)
    return copy


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} {cause}; download or save it again")


def _read_header(file: BinaryIO, size: int, path: Path) -> dict[str, Any]:
    if size <= 8:
        raise _damaged(path, f"is cut short at {size} bytes" if size else "is empty")
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES and start.startswith(_PICKLE_SIGNS):
        raise UnsupportedError(f"{path} is a PyTorch pickle, which can run code when read; convert it to safetensors")
    if start[8:] != b"{":
        raise _damaged(path, f"is not a safetensors file: it starts with {start!r}")
    if length > MAX_JSON_BYTES:
        raise _damaged(path, f"claims a header of {length:,} bytes, over the limit of {MAX_JSON_BYTES:,}")
    if 8 + length > size:
        raise _damaged(path, f"is cut short at {size:,} bytes, inside its header")
    file.seek(8)
    try:
        text = file.read(length).decode()
    except UnicodeDecodeError:
        raise _damaged(path, "has a header that is not UTF-8") from None
    header: dict[str, Any] = parse_json(text, f"the header of {path}")
    return header


def _are_sizes(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _entry(name: str, fields: Any, path: Path, fp8: bool) -> _Entry:
    if not isinstance(fields, dict):
        fields = {}
    dtype, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not (
        isinstance(dtype, str)
        and _are_sizes(shape)
        and _are_sizes(offsets)
        and len(offsets) == 2
        and len(shape) <= _MAX_AXES
        and math.prod(size or 1 for size in shape) < 2**56
    ):
        raise _damaged(path, f"has no valid dtype, shape and offsets for tensor {name!r:.200}")
    if dtype in STORED_DTYPES:
        stored = NUMPY["bfloat16"] if dtype == "BF16" else np.dtype(STORED_DTYPES[dtype])
    elif fp8 and dtype in _FP8_DTYPES:
        stored = np.dtype(getattr(import_module("ml_dtypes"), _FP8_DTYPES[dtype]))
    else:
        raise UnsupportedError(
            f"{path}: tensor {name!r:.200} has dtype {dtype:.40}, which WarpNet cannot read; "
            "use a checkpoint in float32, float16 or bfloat16"
        )
    start, stop = offsets
    if stop - start != math.prod(shape) * stored.itemsize:
        raise _damaged(path, f"gives {stop - start} bytes to tensor {name!r:.200}, which is {dtype} {tuple(shape)}")
    return _Entry(start, stop, name, stored, shape)


def _check_coverage(entries: list[_Entry], base: int, size: int, path: Path) -> None:
    end = 0
    for entry in sorted(entries):
        if entry.start != end:
            raise _damaged(path, f"has a gap or an overlap before tensor {entry.name!r:.200}")
        end = entry.stop
    if base + end > size:
        raise _damaged(path, f"is cut short: it has {size:,} of {base + end:,} bytes")
    if base + end < size:
        raise _damaged(path, f"has {size - base - end:,} bytes after its last tensor")
