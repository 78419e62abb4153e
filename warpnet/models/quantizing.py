"""Builders of quantised decoders: from an ordinary checkpoint, or from one that `Model.save` wrote."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from warpnet.checkpoint.mapped import release
from warpnet.core.dtypes import NUMPY, Array
from warpnet.core.operands import Matrix, Quantized, WeightFormat
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Shape, Tensor
from warpnet.formats import INT8
from warpnet.models.builder import Builder


@dataclass(frozen=True)
class PackedBuilder(Builder):
    """Reads matrices that are already quantised. `stored` collects all that a save must write."""

    format: WeightFormat
    stored: dict[str, Tensor | Array] = field(default_factory=dict)

    def joined(self, shapes: Mapping[str, Shape], *, transposed: bool = False) -> Tensor:
        self.stored.update({name: self.weights.copy(name, shape) for name, shape in shapes.items()})
        return super().joined(shapes, transposed=transposed)

    def matrix(self, shapes: Mapping[str, Shape], *, transposed: bool = False, table: bool = False) -> Matrix:
        name, shape, bits = _joint_name(shapes), _joint_shape(shapes, transposed), INT8 if table else self.format
        array = self.weights.packed(name, bits.data_shape(shape))
        data = self.stored[name] = self.backend.upload(array, lasting=True)
        release(array)
        return Quantized(data, shape, bits, self.dtype)

    def needed_bytes(self) -> int:
        return sum(x.size * (1 if x.dtype == np.uint8 else NUMPY[self.dtype].itemsize) for x in self.weights.unread())


@dataclass(frozen=True)
class QuantizingBuilder(PackedBuilder):
    """Quantises tables at once, and leaves the matrices of blocks `Unread`."""

    tables: list[Mapping[str, Shape]] = field(default_factory=list)
    """What each table was read from. A vocabulary head is the last."""

    def matrix(self, shapes: Mapping[str, Shape], *, transposed: bool = False, table: bool = False) -> Matrix:
        for name, shape in shapes.items():
            self.weights.claim(name, shape)
        if table:
            self.tables.append(shapes)
        unread = Unread(self, shapes, transposed, INT8 if table else self.format)
        return unread.quantized(unread.read()) if table else unread

    def needed_bytes(self) -> int:
        """The result, and the largest tensor before it is quantised."""
        arrays, itemsize = self.weights.unread(), NUMPY[self.dtype].itemsize
        largest = max((array.size for array in arrays), default=0)
        bits = self.format.bits_per_weight
        return int(sum(x.size * (8 if x.size == largest else bits) for x in arrays) / 8) + largest * itemsize


class Unread(Tensor):
    """Holds a matrix's place in a network until its turn comes. It has no memory, so no op may be given it."""

    def __init__(
        self, build: QuantizingBuilder, shapes: Mapping[str, Shape], transposed: bool, bits: WeightFormat
    ) -> None:
        super().__init__(_joint_shape(shapes, transposed), build.dtype, build.backend, None)
        self.name, self._bits, self._stored = _joint_name(shapes), bits, build.stored
        self.read: Callable[[], Tensor] = lambda: Builder.joined(build, shapes, transposed=transposed)

    def quantized(self, values: Tensor, importance: Array | None = None) -> Quantized:
        """`values`, which `read` gave. Without an `importance`, all columns count alike."""
        costs = None
        if self._bits.calibrated:
            costs = self._backend.upload(np.ones(self.shape[1], np.float32) if importance is None else importance)
        data = self._stored[self.name] = Quantize(values, self._bits, costs).run()
        return Quantized(data, self.shape, self._bits, self.dtype)


def _joint_shape(shapes: Mapping[str, Shape], transposed: bool) -> Shape:
    shape = sum(rows for rows, _ in shapes.values()), next(iter(shapes.values()))[1]
    return shape[::-1] if transposed else shape


def _joint_name(shapes: Mapping[str, Shape]) -> str:
    """Such as `layers.0.mlp.gate_proj+up_proj.weight`."""
    parts = zip(*(name.split(".") for name in shapes), strict=True)
    return ".".join("+".join(dict.fromkeys(words)) for words in parts)
