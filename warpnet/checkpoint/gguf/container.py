"""GGUF files as their metadata, and read-only views of mapped memory.

A file is a header of typed keys and values, a list of tensors, and then their aligned bytes. The reader in the `gguf`
package takes seconds over a vocabulary, and believes any count that a damaged file states.
"""

import math
import mmap
import os
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.files import opened
from warpnet.checkpoint.gguf.blocks import FLOAT_TYPES, QUANTIZED_TYPES, READABLE, TYPE_NAMES
from warpnet.core.dtypes import NUMPY, Array
from warpnet.errors import CheckpointError, MissingFileError, UnsupportedError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20
MAX_ITEMS = 3_000_000  # in all of a header's arrays; the largest vocabularies need under half of this
MAX_ENTRIES = 1 << 16  # keys, and tensors
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_STRING, _ARRAY, _FLOAT32 = 8, 9, 6
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MAX_AXES = 4


class Stored(NamedTuple):
    """A tensor. `data` is its floats, or if it is quantised the bytes of each row."""

    type: str
    shape: tuple[int, ...]
    data: Array


def part_names(name: str) -> list[str]:
    """The files of the model that `name` is the whole or a part of."""
    if not (match := PART.search(name)) or not int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def map_model(path: Path) -> tuple[Config, dict[str, Stored]]:
    """The metadata and tensors of a file, or of all the parts of a split one."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    for part in paths if len(paths) > 1 else []:
        if not os.path.exists(part):
            raise MissingFileError(f"{part} is missing, and the model needs all of its {len(paths)} parts")
    metadata, tensors = _map_file(paths[0])
    if (count := metadata.integer("split.count", 1, minimum=0) or 1) != len(paths):
        raise CheckpointError(
            f"{paths[0]} is from a model in {count} parts, but its name implies {len(paths)}; "
            "keep the names that llama-gguf-split gave them, such as model-00001-of-00002.gguf"
        )
    for index, part in enumerate(paths[1:], 1):
        own, more = _map_file(part)
        if (own.values.get("split.no"), own.values.get("split.count")) != (index, count) or more.keys() & tensors:
            raise _damaged(part, f"is not part {index + 1} of {paths[0].name}")
        tensors |= more
    if (stated := metadata.integer("split.tensors.count", len(tensors), minimum=0)) != len(tensors):
        raise _damaged(paths[0], f"lists {stated} tensors, but its parts hold {len(tensors)}")
    return metadata, tensors


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} {cause}; download or convert it again")


def _map_file(path: Path) -> tuple[Config, dict[str, Stored]]:
    with opened(path) as (file, size):
        if (start := file.read(len(MAGIC))) != MAGIC:
            raise _damaged(path, f"is not a GGUF file: it starts with {start!r}" if size else "is empty")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = _Header(path, memory)
    if (version := header.number("I")) not in (2, 3):
        form = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version} of"
        raise UnsupportedError(f"{path} is {form} GGUF, and WarpNet reads little-endian versions 2 and 3")
    tensor_count, key_count = header.count("tensors", MAX_ENTRIES), header.count("keys", MAX_ENTRIES)
    values = {header.text(): header.value() for _ in range(key_count)}
    entries = {header.text(): header.tensor() for _ in range(tensor_count)}
    if len(values) < key_count or len(entries) < tensor_count:
        raise _damaged(path, "has two keys or tensors of one name")
    metadata = Config(values, str(path))
    alignment = metadata.integer("general.alignment", 32, maximum=1 << 30)
    base = end = header.position + -header.position % alignment
    tensors = {}
    for name, (shape, kind, offset) in sorted(entries.items(), key=lambda item: item[1][2]):
        dtype, data_shape = _layout(path, name, kind, shape)
        if base + offset != end + -end % alignment:
            raise _damaged(path, f"has a gap or an overlap before tensor {name!r:.200}")
        if (end := base + offset + math.prod(data_shape) * dtype.itemsize) > size:
            raise _damaged(path, f"is cut short at {size:,} bytes, before the end of tensor {name!r:.200}")
        data = np.frombuffer(memory, dtype, math.prod(data_shape), base + offset)
        tensors[name] = Stored(kind, shape, data.reshape(data_shape))
    if size >= end + alignment:
        raise _damaged(path, f"has {size - end:,} bytes after its last tensor")
    return metadata, tensors


def _layout(path: Path, name: str, kind: str, shape: tuple[int, ...]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype and shape of a tensor's `data`."""
    if not shape or not all(shape):
        raise _damaged(path, f"gives tensor {name!r:.200} the shape {shape}")
    if kind in FLOAT_TYPES:
        return NUMPY[FLOAT_TYPES[kind]], shape
    if kind not in QUANTIZED_TYPES:
        raise UnsupportedError(f"{path}: tensor {name!r:.200} has type {kind}, but {READABLE}; use such a file")
    blocks, rest = divmod(shape[-1], QUANTIZED_TYPES[kind].format.block)
    if rest:
        raise _damaged(path, f"has rows of {shape[-1]} weights in tensor {name!r:.200}, which {kind} cannot hold")
    return np.dtype(np.uint8), (*shape[:-1], blocks * QUANTIZED_TYPES[kind].size)


class _Header:
    """Reads a header in order. Every count is checked before anything of that size is made."""

    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self._path, self._memory, self._items_left = path, memory, MAX_ITEMS
        self._end = min(len(memory), MAX_HEADER_BYTES)
        self.position = len(MAGIC)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > most:
            raise _damaged(self._path, f"claims {count:,} {what}, over the limit of {most:,}")
        return count

    def text(self) -> str:
        try:
            return self._take(int.from_bytes(self._take(8), "little")).decode()
        except UnicodeDecodeError:
            raise _damaged(self._path, f"has text that is not UTF-8 before byte {self.position:,}") from None

    def value(self) -> Any:
        if (kind := self.number("I")) == _STRING:
            return self.text()
        if kind != _ARRAY:
            number = self.number(self._code(kind))
            return float(str(np.float32(number))) if kind == _FLOAT32 else number  # 1e-05, as the original had it
        kind, count = self.number("I"), self.count("more items in its arrays", self._items_left)
        self._items_left -= count
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> tuple[tuple[int, ...], str, int]:
        """The shape, whose axes the file lists in reverse, the type, and the offset."""
        axes = [self.number("Q") for _ in range(self.count("axes of a tensor", _MAX_AXES, "I"))]
        kind = self.number("I")
        return tuple(reversed(axes)), TYPE_NAMES.get(kind, f"number {kind}"), self.number("Q")

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            cause = "an array of arrays" if kind == _ARRAY else f"a value of the unknown type {kind}"
            raise _damaged(self._path, f"has {cause} before byte {self.position:,}")
        return _NUMBERS[kind]

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self._end:
            if self._end < len(self._memory):
                raise _damaged(self._path, f"claims a header over the limit of {MAX_HEADER_BYTES:,} bytes")
            raise _damaged(self._path, f"is cut short at {self._end:,} bytes, inside its header")
        return self._memory[start : self.position]
