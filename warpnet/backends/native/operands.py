"""The params of each kind of operand. They are tuples, in the order in which csrc/cpu/reader.h reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warpnet.core import dtypes
from warpnet.core.operands import ACTIVATIONS, Angles, Heads, Matrix, Norm, Quantized, Rotation, Sequences
from warpnet.core.paging import BlockTable, PagedKV
from warpnet.core.tensor import Tensor
from warpnet.formats.fp8 import Fp8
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
_PLAIN, _BANDED, _GROUPED, _FP8, _MXFP4 = range(5)


class Call(NamedTuple):
    """A kernel's name and its params."""

    kernel: str
    params: Params


class _Layout(NamedTuple):
    """How a matrix is stored."""

    format: int
    bits: int = 0
    grouping: Params | None = None
    dtype: str = "uint8"


def is_readable(matrix: Matrix) -> bool:
    """Whether it has elements, in a format that the kernels read."""
    return 0 not in matrix.shape and _layout(matrix) is not None


def _layout(matrix: Matrix) -> _Layout | None:
    if not isinstance(matrix, Quantized):
        return _Layout(_PLAIN, dtype=matrix.dtype)
    form, columns = matrix.format, matrix.shape[1]
    if type(form) is Halves:
        return _Layout(_PLAIN, dtype=form.name)
    if type(form) is Int8 or type(form) is Int4:
        return _Layout(_BANDED, form.bits)
    if type(form) is Fp8:
        return _Layout(_FP8, 8, (None, form.group or columns, *[None] * 7))
    from warpnet.formats.grouped import SLICE_COLUMNS, Grouped  # which an encoder should not wait for
    from warpnet.formats.mxfp4 import Mxfp4

    if type(form) is Mxfp4:
        return _Layout(_MXFP4, 4)
    if type(form) is not Grouped or form.block % SLICE_COLUMNS or columns % form.block or form.block % form.group:
        return None
    if form.group % SLICE_COLUMNS and 2 * form.group != SLICE_COLUMNS:
        return None
    starts = form.starts(columns)
    fields = (starts.get(field, 0) for field in ("scale_step", "offset", "offset_step", "codes"))
    places = (CONSTANTS, np.frombuffer(form.places, np.int32).ctypes.data, TYPE_CODES["int32"]) if form.places else None
    return _Layout(_GROUPED, form.bits, (form.block, form.group, form.low, *fields, TYPE_CODES[form.floats], places))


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
        storage = layout.format, tensor.shape[-1], layout.bits
        return data, *matrix.shape, *storage, TYPE_CODES[matrix.dtype], input_bits, layout.grouping

    def columns(self, tensor: Tensor, first: int) -> Params:
        return self.data(tensor), first, tensor.shape[1]

    def norm(self, norm: Norm | None) -> Params | None:
        if norm is None:
            return None
        return _NORM_CODES[norm.kind], float(norm.eps), self.data(norm.weight), self.data(norm.bias)

    def heads(self, heads: Heads) -> Params:
        return heads.count, heads.kv_count, heads.size

    def rotation(self, rotation: Rotation | None) -> Params | None:
        if rotation is None:
            return None
        value_norm = None if rotation.value_eps is None else Norm("rms", rotation.value_eps)
        norms = map(self.norm, (rotation.query_norm, rotation.key_norm, value_norm))
        table = rotation.table
        if isinstance(table, Angles):
            angles: Params = None, self.data(table.speeds), table.short_rows, table.gain
        else:
            angles = self.data(table), None, None, None
        return self.data(rotation.positions), *table.shape, *angles, *norms

    def sequences(self, sequences: Sequences) -> Params:
        return sequences.count, self.data(sequences.table)

    def block_table(self, table: BlockTable) -> Params:
        tensors = map(self.data, (table.lengths, table.first_pages, table.pages))
        return self.sequences(table.sequences), *tensors, table.pages.size

    def cache(self, cache: PagedKV | None) -> Params | None:
        if cache is None:
            return None
        return self.data(cache.pool), self.block_table(cache.table), *cache.pool.shape[:2], cache.layer

    def _address(self, tensor: Tensor) -> tuple[int, int]:
        base, start = self.locate(tensor)
        return base, start + tensor._offset * dtypes.NUMPY[tensor.dtype].itemsize
