"""A checkpoint's tensors, where another program has quantised some of the matrices."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint.weights import Weights, plain_name
from warpnet.core.dtypes import Array
from warpnet.formats.grouped import Fields, Grouped
from warpnet.formats.mxfp4 import Blocks, Mxfp4

_PIECE = 1 << 19  # weights unpacked at a time
_PIECE_ROWS = 16  # a piece is a multiple of this many rows, so it is whole bands and whole words of any source


class Packed(NamedTuple):
    """A quantised matrix `[out, in]` that is still in its file. `read` unpacks a slice of its rows."""

    shape: tuple[int, ...]
    format: Grouped
    read: Callable[[slice], Fields]

    def pieces(self) -> Iterator[Fields]:
        """All the rows, a few at a time."""
        return map(self.read, row_slices(*self.shape))


class PackedMxfp4(NamedTuple):
    """The same for a matrix whose codes are not integers."""

    shape: tuple[int, ...]
    format: Mxfp4
    read: Callable[[slice], Blocks]

    def pieces(self) -> Iterator[Blocks]:
        """All the rows, a few at a time."""
        return map(self.read, row_slices(*self.shape))


def row_slices(rows: int, columns: int, piece: int = _PIECE) -> Iterator[slice]:
    """The rows of a matrix, in pieces that are small enough to unpack."""
    step = max(piece // (columns * _PIECE_ROWS), 1) * _PIECE_ROWS
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class PackedWeights(Weights):
    """Among the other tensors, a packed matrix is only a shape. `claim` gives its exact values in float32.

    `transposed` names the matrices that a family expects as (in, out), and `kind` is what `Model.quantize` reports.
    """

    def __init__(
        self,
        source: Path,
        tensors: Mapping[str, Array | Packed | PackedMxfp4],
        prefixes: tuple[str, ...],
        kind: str | None,
        transposed: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.quantized_by, self._transposed = kind, transposed
        self._packed: dict[str, Packed | PackedMxfp4] = {}
        stored = {}
        for stored_name, tensor in tensors.items():
            name = plain_name(stored_name, prefixes)
            if isinstance(tensor, Packed | PackedMxfp4):
                self._packed[name], tensor = tensor, np.broadcast_to(np.uint8(0), tensor.shape)
            stored[stored_name] = tensor.T if transposed(name) else tensor
        super().__init__(source, prefixes, stored)

    @property
    def any_format(self) -> Grouped | Mxfp4 | None:
        """The format of one of the packed matrices."""
        return next((packed.format for packed in self._packed.values()), None)

    def packed(self, name: str, shape: tuple[int, ...]) -> Packed | PackedMxfp4 | None:
        """The tensor, if it is quantised."""
        self._find(name, shape)
        return self._packed.get(name)

    def claim(self, name: str, shape: tuple[int, ...]) -> Array:
        if (packed := self.packed(name, shape)) is None:
            return super().claim(name, shape)
        values = np.concatenate([packed.format.values(piece) for piece in packed.pieces()])  # type: ignore[arg-type]
        return values.T if self._transposed(name) else values

    def equal(self, first: str, second: str) -> bool:
        return not {first, second} & self._packed.keys() and super().equal(first, second)

    def unread_bytes(self, itemsize: int) -> int:
        """The memory that the unread tensors will take, where one that is not packed has elements of this size."""
        sizes = {name: packed.format.bits_per_weight / 8 for name, packed in self._packed.items()}
        return int(sum(self._arrays[name].size * sizes.get(name, itemsize) for name in self._unread))
