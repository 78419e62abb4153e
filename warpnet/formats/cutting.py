"""Takes some rows or columns of a quantised matrix by moving its bytes, so that every weight keeps its value.

An index of -1 stands for padding, whose bytes are zeros. A row of padding is a row of zeros in every format.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import WeightFormat
from warpnet.errors import UnsupportedError
from warpnet.formats import fp8
from warpnet.formats.banded import BAND_ROWS, TILE_COLUMNS, Banded
from warpnet.formats.grouped import SLICE_COLUMNS, Grouped
from warpnet.formats.halves import Halves
from warpnet.formats.mxfp4 import Mxfp4
from warpnet.formats.tiled import Tiled

_BYTES = np.arange(1024)
# The row of a band to which each byte belongs: in a line that has a word for each row, and in a tile of codes.
_WORDS = _BYTES[:64] // 4
_TILES = {4: _BYTES[:512] // 64 * 2 + _BYTES[:512] // 4 % 2, 8: _BYTES // 64 % 8 * 2 + _BYTES // 8 % 2}
_MIXED = -1  # a byte that holds bits of several rows


class _Part(NamedTuple):
    """A stretch of a band. It has a unit of bytes for every `columns` columns, or with 0 one unit for them all."""

    columns: int
    owners: Array
    """The row that each byte of a unit belongs to."""

    def units(self, columns: int) -> int:
        return -(-columns // self.columns) if self.columns else 1


def taken(array: Array, indices: Array, axis: int = 0) -> Array:
    """A contiguous copy of the slices at `indices` along an axis."""
    before, first = (slice(None),) * axis, int(indices[0])
    if first >= 0 and np.array_equal(indices, np.arange(first, first + len(indices))):
        return array[(*before, slice(first, first + len(indices)))].copy()
    found = array.take(indices, axis)
    np.moveaxis(found, axis, 0)[indices < 0] = 0
    return found


def are_whole(indices: Array, unit: int) -> bool:
    """Whether they come in runs of `unit` that start at its multiples. A run may also be all padding."""
    if len(indices) % unit:
        return False
    runs = indices.reshape(-1, unit)
    return bool(np.all((runs < 0).all(1) | (runs == runs[:, :1] // unit * unit + np.arange(unit)).all(1)))


def column_unit(format: WeightFormat, columns: int) -> int:
    """The fewest columns that can be taken apart from the others."""
    return math.lcm(*(part.columns or 1 for part in _parts(format, columns)))


def stored_order(format: WeightFormat) -> Array | None:
    """The column at each place of the data, if the format stores them in another order than their own."""
    places: bytes = getattr(format, "places", b"")
    return np.argsort(np.frombuffer(places, np.int32)) if places else None


def take_rows(format: WeightFormat, data: Array, columns: int, rows: Array) -> tuple[WeightFormat, Array]:
    """The format and the data of these rows."""
    if isinstance(format, fp8.Fp8) and not are_whole(rows, fp8.TILE_COLUMNS):
        format = replace(format, square=False)
    if are_whole(rows, format.block_rows):
        return format, taken(data, rows[:: format.block_rows] // format.block_rows)
    owners = np.concatenate([np.tile(part.owners, part.units(columns)) for part in _parts(format, columns)])
    if _MIXED in owners:
        raise UnsupportedError(
            f"a GPU can split {format.name} weights only at every {BAND_ROWS} rows, which this model's heads do not "
            "end on; use one device, or weights in another format"
        )
    places = np.argsort(owners, kind="stable")
    by_row = data.take(places, axis=1).reshape(len(data) * BAND_ROWS, -1)
    chosen = taken(by_row, np.pad(rows, (0, -len(rows) % BAND_ROWS), constant_values=-1)).reshape(-1, len(places))
    return format, np.pad(chosen.take(np.argsort(places), axis=1), ((0, 0), (0, data.shape[1] - len(places))))


def take_columns(format: WeightFormat, data: Array, columns: int, places: Array) -> tuple[WeightFormat, Array]:
    """The format and the data of the columns at these places of the data, which come in runs of `column_unit`.

    A column of padding has weights that are finite, but need not be zero.
    """
    pieces, start = [], 0
    for part in _parts(format, columns):
        size = part.units(columns) * len(part.owners)
        units = data[:, start : start + size].reshape(len(data), -1, len(part.owners))
        if part.columns:
            units = taken(units, places[:: part.columns] // part.columns, axis=1)
        pieces.append(units.reshape(len(data), -1))
        start += size
    format = _narrowed(format, columns, len(places))
    spare = format.data_shape((1, len(places)))[1] - sum(piece.shape[1] for piece in pieces)
    return format, np.concatenate([*pieces, np.zeros((len(data), spare), np.uint8)], axis=1)


def _narrowed(format: WeightFormat, old: int, new: int) -> WeightFormat:
    """The format of `new` of `old` columns, in the order in which they were stored."""
    if isinstance(format, Tiled):
        source = replace(format.source, places=b"")
        return replace(format, source=source if format.span else replace(source, block=new, group=new))
    if isinstance(format, Grouped):
        block, group = (new if size == old else size for size in (format.block, format.group))
        return replace(format, block=block, group=group, places=b"")
    return format


def _parts(format: WeightFormat, columns: int) -> list[_Part]:
    """A band's stretches, in order. Each format's own module describes them."""
    if isinstance(format, Halves):
        return [_Part(1, np.zeros(2, int))]
    if isinstance(format, Banded):
        return _spans(_WORDS, _TILES[format.bits], 1 if format.groups(2) == 2 else 0)
    if isinstance(format, Mxfp4):
        return _spans(_BYTES[:32] // 4 * 2 + _BYTES[:32] % 2, _TILES[4], 1)
    if isinstance(format, Tiled):
        plain = format.bits in _TILES and not format.step_bytes
        tile = _TILES[format.bits] if plain else np.full(format.tile_bytes, _MIXED)
        return _spans(np.resize(_WORDS, format.header_bytes), tile, format.span)
    if isinstance(format, fp8.Fp8):
        return [_Part(fp8.TILE_COLUMNS, np.arange(BAND_ROWS).repeat(fp8.TILE_COLUMNS)), _Part(format.group, _WORDS)]
    assert isinstance(format, Grouped)
    fields = [
        _Part(columns // count if count > 1 else 0, np.arange(BAND_ROWS).repeat(kind.itemsize))
        for _, count, kind in format.stored(columns)
    ]
    return [*fields, _Part(SLICE_COLUMNS, np.tile(_WORDS, format.bits))]


def _spans(header: Array, tile: Array, span: int) -> list[_Part]:
    """A header before every `span` tiles, or with 0 before them all."""
    if span:
        return [_Part(span * TILE_COLUMNS, np.concatenate([header, *[tile] * span]))]
    return [_Part(0, header), _Part(TILE_COLUMNS, tile)]
