"""Where a network's weights come from. Sources wrap one another; `warpnet.quantize.sources` has more."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint import Weights
from warpnet.checkpoint.mapped import release, unmapped_if_small
from warpnet.core.backend import Backend
from warpnet.core.dtypes import NUMPY, Array, nbytes
from warpnet.core.operands import Matrix, Quantized, WeightFormat
from warpnet.core.tensor import Shape, Tensor
from warpnet.formats import INT8
from warpnet.formats.halves import Halves
from warpnet.models.huge_pages import HugePages

TABLE_FORMAT = INT8  # for token embeddings and LM heads, where no averaging hides the error in a token's row
_WIDEST_NARROW = 256
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\..*|(?<=\.block_sparse_moe)\..*")


def is_wide(shape: Shape) -> bool:
    """Whether a matrix, or each in a stack, is large enough for the CPU to gain from reading it in fewer bits."""
    return len(shape) > 1 and min(shape[-2:]) > _WIDEST_NARROW


def bytes_to_quantize(weights: Weights, format: WeightFormat, dtype: str) -> int:
    """The unread tensors in `format`, and the most that is held unquantised: one tensor, or one layer's experts."""
    arrays, together = weights.unread(), Counter[str]()
    tokens = max((len(array) for array in arrays.values() if array.ndim == 2), default=0)
    bits = 0.0
    for name, array in arrays.items():
        bits += array.size * (TABLE_FORMAT if array.shape[:-1] == (tokens,) else format).bits_per_weight
        together[_WITHIN_EXPERTS.sub("", name)] += array.size
    return int(bits / 8) + max(together.values(), default=0) * NUMPY[dtype].itemsize


class Wanted(NamedTuple):
    """A weight that a family asks for: the rows of the stored `parts` one after another, in `dtype`."""

    parts: Mapping[str, Shape]
    dtype: str
    transposed: bool = False
    """The parts are stored as (in, out)."""
    table: bool = False
    """It is a token embedding or an LM head, with a row for each token."""

    @property
    def shape(self) -> Shape:
        """The shape of the stacked parts, as (out, in)."""
        shapes = list(self.parts.values())
        shape = sum(part[0] for part in shapes), *shapes[0][1:]
        return shape[::-1] if self.transposed else shape

    @property
    def name(self) -> str:
        """Such as `layers.0.mlp.gate_proj+up_proj.weight`."""
        words = zip(*(name.split(".") for name in self.parts), strict=True)
        return ".".join("+".join(dict.fromkeys(choices)) for choices in words)


class WeightSource:
    """Gives a checkpoint's tensors as they are stored, but for their dtype."""

    format: WeightFormat | None = None
    """The format of the matrices, if they are quantised."""

    def __init__(self, weights: Weights, backend: Backend, most_bytes: int | None = None) -> None:
        self.weights, self.backend = weights, backend
        self.most_bytes = most_bytes
        """What the user's `max_memory` leaves for these weights."""
        self.huge_pages: HugePages | None = None
        """Where `settle` moves matrices."""

    def tensor(self, wanted: Wanted) -> Tensor:
        """A weight that is never quantised."""
        computed = any(name in self.weights.computed for name in wanted.parts)
        if not (computed or wanted.transposed or self.backend.traits.shares_host_memory):
            parts = [self.weights.claim(name, shape) for name, shape in wanted.parts.items()]
            if all(part.dtype == NUMPY[wanted.dtype] and part.flags.c_contiguous for part in parts):  # no joined copy
                return self.backend.upload_parts(wanted.shape, wanted.dtype, _released_after_use(parts))
        values = self.weights.join(wanted.parts, wanted.dtype, transposed=wanted.transposed)
        moves_neighbours = self.huge_pages and not is_wide(wanted.shape)
        return self.upload(unmapped_if_small(values) if moves_neighbours else values)

    def matrix(self, wanted: Wanted) -> Matrix:
        """A weight that another source may quantise."""
        kind, *others = {self.weights.stored_dtype(name) for name in wanted.parts}
        if others or not is_wide(wanted.shape) or not self._keeps(kind, wanted.dtype):
            return self.tensor(wanted)
        values = self.weights.join(wanted.parts, kind, transposed=wanted.transposed)
        return Quantized(self.upload(values.view(np.uint8)), wanted.shape, Halves(kind), wanted.dtype)

    def settle(self, matrix: Matrix) -> None:
        """Move a matrix that will last to where it is quickest to read, unless it has no data yet."""
        tensor = matrix.data if isinstance(matrix, Quantized) else matrix
        if self.huge_pages and is_wide(matrix.shape) and tensor._memory is not None:
            tensor._memory = self.huge_pages.holding(tensor._memory)

    def reworked(self, values: Tensor) -> Matrix:
        """A matrix that a family has computed from the checkpoint's tensors. Only an encoder's source quantises it."""
        return values

    def _keeps(self, stored: str, dtype: str) -> bool:
        """Whether a matrix of `dtype` stays in the narrower dtype in which it is `stored`."""
        widens = self.backend.traits.widens_weights and not self.weights.computed
        return widens and dtype == "float32" and stored in ("float16", "bfloat16")

    def needed_bytes(self, dtype: str) -> int:
        """The memory that loading the unread tensors will take."""
        return sum(
            array.nbytes
            if is_wide(array.shape) and self._keeps(array.dtype.name, dtype)
            else nbytes(array.shape, dtype)
            for array in self.weights.unread().values()
        )

    def upload(self, array: Array) -> Tensor:
        """`array` on the device. If it lay in a file, the pages that were read are let go."""
        tensor = self.backend.upload(array, lasting=True)
        release(array)
        return tensor


def _released_after_use(parts: Iterable[Array]) -> Iterator[Array]:
    for part in parts:
        yield part
        release(part)


class WrappingSource(WeightSource):
    """Passes on to `inner` whatever a subclass does not override."""

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner.weights, inner.backend, inner.most_bytes)
        self.inner, self.format, self.huge_pages = inner, inner.format, inner.huge_pages

    def tensor(self, wanted: Wanted) -> Tensor:
        return self.inner.tensor(wanted)

    def matrix(self, wanted: Wanted) -> Matrix:
        return self.inner.matrix(wanted)

    def needed_bytes(self, dtype: str) -> int:
        return self.inner.needed_bytes(dtype)
