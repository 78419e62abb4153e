"""The params of each kind of operand. They are tuples, in the order in which csrc/cpu/bindings.cpp reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warpnet.core import dtypes
from warpnet.core.operands import ACTIVATIONS, Heads, Matrix, Norm, Quantized, Rotation
from warpnet.core.paging import PagedKV
from warpnet.core.tensor import Tensor
from warpnet.formats.halves import Halves
from warpnet.formats.int4 import Int4
from warpnet.formats.int8 import Int8

Params = tuple[Any, ...]
Locate = Callable[[Tensor], tuple[int, int]]
"""Which of a run's base addresses a tensor's memory is counted from, and how many bytes after it that starts."""
CONSTANTS = 0
"""The base address of constants, which is 0."""

# The values of the enums in csrc/cpu/kernels.h.
TYPE_CODES = {name: code for code, name in enumerate(dtypes.ALL)}
ACTIVATION_CODES = {name: code for code, name in enumerate((None, *ACTIVATIONS))}
_NORM_CODES = {"layer": 1, "rms": 2, "l2": 3}


class _Layout(NamedTuple):
    """How a matrix is stored."""

    dtype: str
    bits: int = 0
    grouping: Params | None = None


def is_readable(matrix: Matrix) -> bool:
    """Whether it has elements, in a format that the kernels read."""
    return 0 not in matrix.shape and _layout(matrix) is not None


def _layout(matrix: Matrix) -> _Layout | None:
    if not isinstance(matrix, Quantized):
        return _Layout(matrix.dtype)
    form, columns = matrix.format, matrix.shape[1]
    if type(form) is Halves:
        return _Layout(form.name)
    if type(form) is Int8 or type(form) is Int4:
        return _Layout("uint8", form.bits)
    from warpnet.formats.grouped import SLICE_COLUMNS, Grouped  # which an encoder should not wait for

    if type(form) is not Grouped or columns % SLICE_COLUMNS or columns % form.block or form.block % form.group:
        return None
    if form.group % SLICE_COLUMNS and 2 * form.group != SLICE_COLUMNS:
        return None
    starts = form.starts(columns)
    fields = (starts.get(field, 0) for field in ("scale_step", "offset", "offset_step", "codes"))
    places = (CONSTANTS, np.frombuffer(form.places, np.int32).ctypes.data, TYPE_CODES["int32"]) if form.places else None
    sizes = form.block, form.group, form.low, matrix.data.shape[1]
    return _Layout("uint8", form.bits, (*sizes, *fields, TYPE_CODES[form.floats], places))


class Describe(NamedTuple):
    """Gives the params of each kind of operand, and None for one that is absent."""

    locate: Locate

    def data(self, tensor: Tensor | None) -> Params | None:
        if tensor is None:
            return None
        return *self._address(tensor), TYPE_CODES[tensor.dtype]

    def matrix(self, matrix: Matrix) -> Params:
        layout = _layout(matrix)
        assert layout is not None
        tensor, input_bits = (matrix.data, matrix.input_bits) if isinstance(matrix, Quantized) else (matrix, None)
        data = *self._address(tensor), TYPE_CODES[layout.dtype]
        return data, *matrix.shape, layout.bits, TYPE_CODES[matrix.dtype], input_bits, layout.grouping

    def norm(self, norm: Norm | None) -> Params | None:
        if norm is None:
            return None
        return _NORM_CODES[norm.kind], float(norm.eps), self.data(norm.weight), self.data(norm.bias)

    def heads(self, heads: Heads) -> Params:
        return heads.count, heads.kv_count, heads.size

    def rotation(self, rotation: Rotation | None) -> Params | None:
        if rotation is None:
            return None
        norms = self.norm(rotation.query_norm), self.norm(rotation.key_norm)
        return self.data(rotation.positions), self.data(rotation.table), *rotation.table.shape, *norms

    def cache(self, cache: PagedKV | None) -> Params | None:
        if cache is None:
            return None
        table = cache.table
        tensors = map(self.data, (cache.pool, table.lengths, table.first_pages, table.pages))
        return *tensors, *cache.pool.shape[:2], cache.layer, table.pages.size

    def _address(self, tensor: Tensor) -> tuple[int, int]:
        base, start = self.locate(tensor)
        return base, start + tensor._offset * dtypes.NUMPY[tensor.dtype].itemsize
