"""Matrices of 8-bit or 4-bit codes, and the ops that make them and read their rows.

`backends.cpu.packing` defines the layout and the values, and `backends.cpu.fitting` how they are chosen.
"""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import FORMATS, Quantized, packed_shape
from warpnet.core.ops import Op
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class Quantize(Op):
    """The `data` of a `Quantized` that is close to `weight`.

    Four bits need `importance`, float32 `[columns]` and positive: what a squared error in each column costs.
    """

    weight: Tensor
    bits: int
    importance: Tensor | None = None

    def check(self) -> tuple[Shape, str]:
        weight = checks.tensor("quantize", "weight", self.weight, min_ndim=2)
        if weight.ndim != 2 or not weight.size:
            raise InputError(f"quantize: weight must be a matrix with elements, got shape {weight.shape}")
        if self.bits not in FORMATS.values() or (self.bits == 4) != (self.importance is not None):
            raise InputError(f"quantize: bits must be 8, or 4 with an importance; got {self.bits!r}")
        checks.optional("quantize", "importance", self.importance, "float32", weight.shape[1:])
        return packed_shape(weight.shape, self.bits), "uint8"


@dataclass(frozen=True)
class Lookup(Op):
    """The rows `ids` of `table`, in float32. The caller checks that ids are in range."""

    table: Quantized
    ids: Tensor

    def check(self) -> tuple[Shape, str]:
        table = checks.matrix("lookup", "the table", self.table)
        return (*checks.tensor("lookup", "ids", self.ids, ("int32",)).shape, table.shape[1]), "float32"
