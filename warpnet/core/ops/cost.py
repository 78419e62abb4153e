"""How an op counts the least that it must do: its FLOPs, and the bytes that it reads or writes, each once.

Products of matrices count two FLOPs for each multiply-add, and nothing for what is fused with them. A function such as
exp or GELU counts as one. Padding rows, and tables of lengths and pages, count for nothing.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm
from warpnet.core.tensor import Shape, Tensor

_NORM_FLOPS = {"layer": 5, "rms": 3, "l2": 3}  # for each element


class Cost(NamedTuple):
    """`dtype` is that of the arithmetic's operands."""

    name: str
    shape: str
    dtype: str
    flops: int
    bytes: int


class Live(NamedTuple):
    """The sequences of a model's pass, without its padding."""

    lengths: list[int]
    """The tokens that each brings."""
    contexts: list[int]
    """Those, and the ones that it has in the cache."""
    outputs: int = 0
    """The rows of a decoder's step that have logits."""


@dataclass(frozen=True)
class Meter:
    """What one op of a pass is counted against."""

    results: Sequence[Tensor]
    rows: int | None
    """How many leading rows of a tensor with one for each token are live; None if the pass has no padding."""
    live: Live | None
    values: Callable[[Tensor], Array | None]
    """Of an input or a constant; None for the result of an op."""

    @property
    def shape(self) -> Shape:
        """Of the live part of the first result."""
        shape = self.results[0].shape
        return shape if self.rows is None else (self.rows, *shape[1:])

    def live_bytes(self, *tensors: Tensor | None) -> int:
        """The bytes in the live rows of these tensors."""
        if self.rows is None:
            return whole_bytes(tensors)
        return self.rows * sum(row_bytes(tensor) for tensor in set(tensors) if tensor is not None)

    def moved(self, reads: Iterable[Tensor], *by_row: Tensor | None) -> int:
        """The bytes in the live rows of `by_row` and of the results, and in all of the other `reads`."""
        return self.live_bytes(*by_row, *self.results) + whole_bytes(set(reads) - set(by_row))

    def distinct(self, ids: Tensor) -> int:
        """How many different rows of a table the live `ids` name."""
        values = self.values(ids)
        return self.shape[0] if values is None else len(np.unique(values.reshape(-1)[: self.rows]))

    def elementwise(self, name: str, flops_each: int, nbytes: int) -> Cost:
        """The cost of an op that spends the same on each element of its result."""
        return Cost(name, shape_text(*self.shape), self.results[0].dtype, flops_each * math.prod(self.shape), nbytes)


def fused_name(*parts: object) -> str:
    """Such as "linear + gelu". Parts that are not texts are left out."""
    return " + ".join(part for part in parts if isinstance(part, str))


def shape_text(*sizes: object) -> str:
    """Such as "3 x 5"."""
    return " x ".join(map(str, sizes or [1]))


def norm_name(norm: Norm | None) -> str | None:
    """Such as "rms_norm"."""
    return f"{norm.kind}_norm" if norm else None


def norm_flops(norm: Norm | None) -> int:
    """For each element."""
    return _NORM_FLOPS[norm.kind] + len(norm.vectors) if norm else 0


def whole_bytes(tensors: Iterable[Tensor | None]) -> int:
    """Each distinct tensor counts once."""
    return sum(tensor.nbytes for tensor in set(tensors) if tensor is not None)


def row_bytes(tensor: Tensor) -> int:
    """Along the first axis."""
    return tensor.nbytes // max(tensor.shape[0], 1)
