"""Turns an op into a call of a kernel. Params are tuples, in the order in which csrc/cpu/bindings.cpp reads them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warpnet.core import dtypes, ops
from warpnet.core.operands import ACTIVATIONS, Heads, Matrix, Norm, Quantized, Rotation
from warpnet.core.paging import PagedKV
from warpnet.core.tensor import Tensor
from warpnet.formats.int4 import Int4
from warpnet.formats.int8 import Int8

Params = tuple[Any, ...]
Locate = Callable[[Tensor], tuple[int, int]]
"""Which of a run's base addresses a tensor's memory is counted from, and how many bytes after it that starts."""

# The values of the enums in csrc/cpu/kernels.h.
_TYPES = {name: code for code, name in enumerate(dtypes.ALL)}
_ACTIVATIONS = {name: code for code, name in enumerate((None, *ACTIVATIONS))}
_NORMS = {"layer": 1, "rms": 2, "l2": 3}

_WIDEST_VECTOR = 16  # floats, which must all lie in one group
_MOST_LOOKUPS = 3
_WIDEST_HEAD = 128
_NO_WINDOW = 1 << 30


class Call(NamedTuple):
    """A kernel's name and its params."""

    kernel: str
    params: Params


def has_kernel(op: ops.Op, results: Sequence[ops.Spec | Tensor]) -> bool:
    """Whether `lower` takes this op. Empty operands, and formats that have no kernel, are left to NumPy."""
    if type(op) not in _LOWERINGS or 0 in results[0].shape:
        return False
    if isinstance(op, ops.Linear):
        return _is_readable(op.weight)
    if isinstance(op, ops.Embed):
        return len(op.lookups) <= _MOST_LOOKUPS and all(_is_readable(table) for table, _ in op.lookups)
    if isinstance(op, ops.Attention):
        plain = op.heads.size <= _WIDEST_HEAD and op.scores.cap is None and op.scores.sinks is None
        return plain and op.qkv[-1].size > 0 and (op.rotation is None or op.cache is not None)
    return True


def lower(op: ops.Op, out: Tensor, locate: Locate) -> Call:
    """The call that writes the result of `op` to `out`."""
    return _LOWERINGS[type(op)](op, out, _Describe(locate))


def _is_readable(matrix: Matrix) -> bool:
    return 0 not in matrix.shape and (not isinstance(matrix, Quantized) or _layout(matrix) is not None)


def _layout(matrix: Quantized) -> tuple[int, Params | None] | None:
    """The bits of a code and, for a grouped format, its `Grouping`. None if no kernel reads the format."""
    from warpnet.formats import grouped  # which an encoder should not wait for

    form, columns = matrix.format, matrix.shape[1]
    if type(form) is Int8 or type(form) is Int4:
        return form.bits, None
    if type(form) is not grouped.Grouped or form.places:
        return None
    if form.group % _WIDEST_VECTOR or form.block % form.group or columns % form.block:
        return None
    bits = (form.high - form.low).bit_length()
    starts, end = dict.fromkeys(grouped.Fields._fields[1:], 0), bits * columns // 8
    for field in form.fields:
        starts[field] = end
        end += columns // form.group if field.endswith("step") else dtypes.nbytes((columns // form.block,), form.floats)
    assert end == matrix.data.shape[1]
    return bits, (form.block, form.group, form.low, end, *starts.values(), _TYPES[form.floats])


class _Describe(NamedTuple):
    """Gives the params of each kind of operand, and None for one that is absent."""

    locate: Locate

    def data(self, tensor: Tensor | None) -> Params | None:
        if tensor is None:
            return None
        base, start = self.locate(tensor)
        return base, start + tensor._offset * dtypes.NUMPY[tensor.dtype].itemsize, _TYPES[tensor.dtype]

    def matrix(self, matrix: Matrix) -> Params:
        data, layout = (matrix.data, _layout(matrix)) if isinstance(matrix, Quantized) else (matrix, (0, None))
        assert layout is not None
        bits, grouping = layout
        return self.data(data), *matrix.shape, bits, _TYPES[matrix.dtype], grouping

    def norm(self, norm: Norm | None) -> Params | None:
        if norm is None:
            return None
        return _NORMS[norm.kind], float(norm.eps), self.data(norm.weight), self.data(norm.bias)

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


def _heads(heads: Heads) -> Params:
    return heads.count, heads.kv_count, heads.size


def _linear(op: ops.Linear, out: Tensor, describe: _Describe) -> Call:
    tensors = map(describe.data, (op.x, op.bias, op.residual, out))
    operands = describe.matrix(op.weight), describe.norm(op.pre_norm)
    return Call("linear", (*tensors, *operands, _ACTIVATIONS[op.activation], math.prod(out.shape[:-1]), bool(op.gated)))


def _attention(op: ops.Attention, out: Tensor, describe: _Describe) -> Call:
    scores, sequences = op.scores, op.cache.table.sequences if op.cache else op.sequences
    params = (
        *((describe.data(tensor), column, tensor.shape[1]) for tensor, column in op.operands()),
        *map(describe.data, (sequences.table, scores.bias, out)),
        _heads(op.heads),
        out.shape[0],
        min(tensor.shape[0] for tensor, _ in op.operands()[1:]),
        sequences.count,
        min(int(scores.window or _NO_WINDOW), _NO_WINDOW),
        0 if scores.bias is None else scores.bias.shape[1] // 2,
        op.scale,
        bool(scores.causal),
        describe.rotation(op.rotation),
        describe.cache(op.cache),
    )
    return Call("attention", params)


def _rotary(op: ops.Rotary, out: Tensor, describe: _Describe) -> Call:
    tensors = map(describe.data, (op.qkv, out))
    return Call("rotary", (*tensors, _heads(op.heads), describe.rotation(op.rotation), out.shape[0]))


def _normalize(op: ops.Normalize, out: Tensor, describe: _Describe) -> Call:
    tensors = map(describe.data, (op.x, op.residual, out))
    return Call("normalize", (*tensors, describe.norm(op.norm), math.prod(out.shape[:-1]), out.shape[-1]))


def _embed(op: ops.Embed, out: Tensor, describe: _Describe) -> Call:
    unused = [None] * (_MOST_LOOKUPS - len(op.lookups))
    tables = *(describe.matrix(table) for table, _ in op.lookups), *unused
    ids = *(describe.data(ids) for _, ids in op.lookups), *unused
    sizes = len(op.lookups), math.prod(out.shape[:-1])
    return Call("embed", (*tables, *ids, describe.data(out), describe.norm(op.norm), *sizes))


def _gather(op: ops.Gather, out: Tensor, describe: _Describe) -> Call:
    return _embed(ops.Embed(((op.x, op.rows),)), out, describe)


_LOWERINGS: dict[type[ops.Op], Callable[[Any, Tensor, _Describe], Call]] = {
    ops.Linear: _linear,
    ops.Attention: _attention,
    ops.Rotary: _rotary,
    ops.Normalize: _normalize,
    ops.Embed: _embed,
    ops.Gather: _gather,
}
