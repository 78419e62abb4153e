"""The one layout for other programs' quantised weights. It holds their codes and scales unchanged. Only a CPU reads it.

    weight = code * scale * scale_step + offset * offset_step

A row has a scale and an offset, both floats, for each *block* of columns, and their steps, small integers, for each
*group*. A format stores only the fields that its source has: an absent step is 1, and an absent offset 0.

A row's bytes are its codes and then each field. Codes count from `low`, and are split into planes of 8, 4, 2 or 1 bits,
lowest first. A plane of 4 bits has the first half of the row in its low nibbles, and so on for narrower ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import NUMPY, Array, rounded
from warpnet.core.tensor import Shape
from warpnet.errors import UnsupportedError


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
    block_rows = 1

    def __post_init__(self) -> None:
        bits = (self.high - self.low).bit_length()
        self._planes = [width for width in (8, 4, 2, 1) if bits & width]
        self.bits_per_weight = 8 * self.data_shape((1, 8 * self.block))[1] / (8 * self.block)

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

    def data_shape(self, shape: Shape) -> Shape:
        fields = sum(count * dtype.itemsize for _, count, dtype in self._stored(shape[1]))
        return shape[0], sum(self._planes) * shape[1] // 8 + fields

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        codes, start, shift = np.zeros((len(data), columns), np.uint8), 0, 0
        for width in self._planes:
            size = width * columns // 8
            plane = data[:, start : start + size]
            for index in range(8 // width):
                codes[:, index * size : (index + 1) * size] |= (plane >> index * width & 2**width - 1) << shift
            start, shift = start + size, shift + width
        codes += self.low % 256
        fields = {}
        for field, count, kind in self._stored(columns):
            fields[field] = data[:, start : start + count * kind.itemsize].view(kind)
            start += count * kind.itemsize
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
        rows, columns = source.codes.shape
        codes, parts = (source.codes - np.int8(self.low)).view(np.uint8), []
        for width in self._planes:
            runs = (codes & 2**width - 1).reshape(rows, 8 // width, -1)
            parts.append(np.bitwise_or.reduce(runs << np.arange(0, 8, width, dtype=np.uint8)[:, None], axis=1))
            codes >>= width
        for field, count, kind in self._stored(columns):
            if (values := getattr(source, field)) is None:
                values = np.full((rows, 1), field != "offset")
            parts.append(values.astype(kind).repeat(count // values.shape[1], axis=1).view(np.uint8))
        return np.concatenate(parts, axis=1)

    def fit(self, weight: Array, importance: Array | None) -> Array:
        raise UnsupportedError(f"WarpNet reads {self.name}, but does not quantise to it; use 'int8' or 'int4'")

    def _stored(self, columns: int) -> list[tuple[str, int, np.dtype[np.generic]]]:
        """Each field, with the number and dtype of its values in a row."""
        return [
            (field, columns // self.group, np.dtype(np.int8))
            if field.endswith("step")
            else (field, columns // self.block, NUMPY[self.floats])
            for field in self.fields
        ]
