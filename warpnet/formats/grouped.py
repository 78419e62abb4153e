"""The one layout for other programs' quantised weights. It holds their codes and scales unchanged. Only a CPU reads it.

    weight = code * scale * scale_step + offset * offset_step

A row has a scale and an offset, both floats, for each *block* of columns, and their steps, small integers, for each
*group*. A format stores only the fields that its source has: an absent step is 1, and an absent offset 0.

A band of 16 rows is each field, as `[blocks or groups, rows]`, and then its codes, in *slices* of 32 columns.
Codes count from `low`, and are split into planes of 8, 4, 2 or 1 bits, lowest first. A plane of
w bits takes w lines of a slice. A line has four bytes for each row, and columns `4q` to `4q + 3` lie in those of line
`q % w`, from bit `q // w * w` up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import NUMPY, Array, rounded
from warpnet.core.tensor import Shape
from warpnet.errors import UnsupportedError

BAND_ROWS, SLICE_COLUMNS = 16, 32
_LINE_BYTES = 64
_PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


class Fields(NamedTuple):
    """Some rows of a matrix, unpacked. Each array is `[rows, n]`, and its `n` values share the columns equally."""

    codes: Array
    scale: Array
    scale_step: Array | None = None
    offset: Array | None = None
    offset_step: Array | None = None


def _product(factor: Array, step: Array | None) -> Array:
    factor = factor.astype(np.float32)
    return factor if step is None else factor.repeat(step.shape[1] // factor.shape[1], axis=1) * step


def _stacked(pieces: Sequence[Fields]) -> Fields:
    codes, scale, *others = zip(*pieces, strict=True)
    rest = (None if field[0] is None else np.concatenate(field) for field in others)
    return Fields(np.concatenate(codes), np.concatenate(scale), *rest)


def _mask(width: int) -> int:
    """The lowest bits of each byte of a word."""
    return ((1 << width) - 1) * 0x01010101


@dataclass(unsafe_hash=True)
class Grouped:
    """A `WeightFormat` whose codes go from `low` to `high`."""

    name: str
    low: int
    high: int
    block: int
    group: int
    fields: tuple[str, ...] = ("scale",)
    """Those that are stored, in the order of `Fields`."""
    floats: str = "float16"
    """The dtype of scales and offsets."""
    places: bytes = b""
    """If the columns are stored sorted by group, the int32 place of each."""
    calibrated = False
    block_rows = BAND_ROWS

    def __post_init__(self) -> None:
        self.bits = min(bits for bits in _PLANES if self.high - self.low < 2**bits)
        fields = sum(count * dtype.itemsize for _, count, dtype in self.stored(self.block))
        self.bits_per_weight = self.bits + 8 * fields / self.block

    @classmethod
    def holding(cls, formats: Sequence[Grouped]) -> Grouped:
        """The smallest format that holds the rows of all of these, which must have the same `places`."""
        return cls(
            "+".join(dict.fromkeys(form.name for form in formats)),
            min(form.low for form in formats),
            max(form.high for form in formats),
            math.gcd(*(form.block for form in formats)),
            math.gcd(*(form.group for form in formats)),
            tuple(field for field in Fields._fields if any(field in form.fields for form in formats)),
            formats[0].floats if len({form.floats for form in formats}) == 1 else "float32",
            formats[0].places,
        )

    def starts(self, columns: int) -> dict[str, int]:
        """The byte of a band at which each stored field starts, and the codes."""
        starts, end = {}, 0
        for field, count, kind in self.stored(columns):
            starts[field], end = end, end + BAND_ROWS * count * kind.itemsize
        return starts | {"codes": end}

    def data_shape(self, shape: Shape) -> Shape:
        code_bytes = -(-shape[1] // SLICE_COLUMNS) * self.bits * _LINE_BYTES
        return -(-shape[0] // BAND_ROWS), self.starts(shape[1])["codes"] + code_bytes

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        starts, rows = self.starts(columns), len(data) * BAND_ROWS
        lines = data[:, starts["codes"] :].view(np.uint32).reshape(len(data), -1, self.bits, BAND_ROWS)
        quads, done = np.zeros((*lines.shape[:2], SLICE_COLUMNS // 4, BAND_ROWS), np.uint32), 0
        for width in _PLANES[self.bits]:
            for shift in range(0, 8, width):
                quads[:, :, shift : shift + width] |= (lines[:, :, done : done + width] >> shift & _mask(width)) << done
            done += width
        codes = np.ascontiguousarray(np.moveaxis(quads, 3, 1)).view(np.uint8).reshape(rows, -1)[:, :columns]
        codes += self.low % 256
        fields = {}
        for field, count, kind in self.stored(columns):
            stored = data[:, starts[field] :][:, : BAND_ROWS * count * kind.itemsize].view(kind)
            fields[field] = stored.reshape(len(data), count, BAND_ROWS).swapaxes(1, 2).reshape(rows, count)
        return rounded(self.values(Fields(codes.view(np.int8), **fields)), dtype)

    def values(self, source: Fields) -> Array:
        """The weights, in float32."""
        values, scale = source.codes.astype(np.float32, order="C"), _product(source.scale, source.scale_step)
        values.reshape(*scale.shape, -1)[...] *= scale[..., None]
        if source.offset is not None:
            offset = _product(source.offset, source.offset_step)
            values.reshape(*offset.shape, -1)[...] += offset[..., None]
        return values.take(np.frombuffer(self.places, np.int32), axis=1) if self.places else values

    def encode(self, source: Fields) -> Array:
        """The data of rows that come in this format, or in one that it is `holding`."""
        (rows, columns), source = source.codes.shape, self._conformed(source)
        starts, data = self.starts(columns), np.zeros(self.data_shape((rows, columns)), np.uint8)

        def by_bands(values: Array) -> Array:
            whole = np.pad(values, ((0, -rows % BAND_ROWS), (0, 0))) if rows % BAND_ROWS else values
            return np.ascontiguousarray(whole.reshape(len(data), BAND_ROWS, -1).swapaxes(1, 2))

        for field in self.fields:
            stored = by_bands(getattr(source, field)).view(np.uint8).reshape(len(data), -1)
            data[:, starts[field] :][:, : stored.shape[1]] = stored
        codes = np.zeros((rows, columns + -columns % SLICE_COLUMNS), np.int8)
        np.subtract(source.codes, np.int8(self.low), out=codes[:, :columns])
        quads, done = by_bands(codes.view(np.uint32)).reshape(len(data), -1, SLICE_COLUMNS // 4, BAND_ROWS), 0
        lines = data[:, starts["codes"] :].view(np.uint32).reshape(len(data), -1, self.bits, BAND_ROWS)
        for width in _PLANES[self.bits]:
            for shift in range(0, 8, width):
                lines[:, :, done : done + width] |= (quads[:, :, shift : shift + width] >> done & _mask(width)) << shift
            done += width
        return data

    def whole_bands(self, pieces: Iterable[Fields]) -> Iterator[Fields]:
        """The same rows, in pieces of which only the last may end within a band."""
        waiting: list[Fields] = []
        for piece in pieces:
            waiting.append(self._conformed(piece))
            if sum(len(each.codes) for each in waiting) % BAND_ROWS == 0:
                yield _stacked(waiting)
                waiting = []
        if waiting:
            yield _stacked(waiting)

    def fit(self, weight: Array, importance: Array | None) -> Array:
        raise UnsupportedError(f"WarpNet reads {self.name}, but does not quantise to it; use 'int8' or 'int4'")

    def _conformed(self, source: Fields) -> Fields:
        """With exactly the fields that this format stores."""
        (rows, columns), fields = source.codes.shape, {}
        for field, count, kind in self.stored(columns):
            if (values := getattr(source, field)) is None:
                values = np.full((rows, 1), field != "offset")
            values = values.astype(kind, copy=False)
            fields[field] = values if values.shape[1] == count else values.repeat(count // values.shape[1], axis=1)
        return Fields(source.codes, **fields)

    def stored(self, columns: int) -> list[tuple[str, int, np.dtype[np.generic]]]:
        """Each field, with the number and dtype of its values in a row."""
        return [
            (field, columns // self.group, np.dtype(np.int8))
            if field.endswith("step")
            else (field, columns // self.block, NUMPY[self.floats])
            for field in self.fields
        ]
