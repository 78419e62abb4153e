"""Turns an op into a call of a kernel. Params are tuples, in the order in which csrc/cpu/bindings.cpp reads them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from warpnet.backends.native.operands import ACTIVATION_CODES, Describe, Locate, Params, is_readable
from warpnet.core import ops
from warpnet.core.tensor import Tensor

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
        return is_readable(op.weight)
    if isinstance(op, ops.Embed):
        return len(op.lookups) <= _MOST_LOOKUPS and all(is_readable(table) for table, _ in op.lookups)
    if isinstance(op, ops.Attention | ops.Rotary) and op.rotation and op.rotation.value_eps is not None:
        return False
    if isinstance(op, ops.Attention) and op.cache and op.cache.fp8:
        return False
    if isinstance(op, ops.Attention):
        plain = op.heads.size <= _WIDEST_HEAD and op.scores.cap is None and op.scores.sinks is None
        return plain and op.qkv[-1].size > 0 and (op.rotation is None or op.cache is not None)
    return True


def lower(op: ops.Op, out: Tensor, locate: Locate) -> Call:
    """The call that writes the result of `op` to `out`."""
    return _LOWERINGS[type(op)](op, out, Describe(locate))


def _linear(op: ops.Linear, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.x, op.bias, op.residual, out))
    operands = describe.matrix(op.weight), describe.norm(op.pre_norm)
    return Call(
        "linear", (*tensors, *operands, ACTIVATION_CODES[op.activation], math.prod(out.shape[:-1]), bool(op.gated))
    )


def _attention(op: ops.Attention, out: Tensor, describe: Describe) -> Call:
    scores, sequences = op.scores, op.cache.table.sequences if op.cache else op.sequences
    params = (
        *((describe.data(tensor), column, tensor.shape[1]) for tensor, column in op.operands()),
        *map(describe.data, (sequences.table, scores.bias, out)),
        describe.heads(op.heads),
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


def _rotary(op: ops.Rotary, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.qkv, out))
    return Call("rotary", (*tensors, describe.heads(op.heads), describe.rotation(op.rotation), out.shape[0]))


def _normalize(op: ops.Normalize, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.x, op.residual, out))
    return Call("normalize", (*tensors, describe.norm(op.norm), math.prod(out.shape[:-1]), out.shape[-1]))


def _embed(op: ops.Embed, out: Tensor, describe: Describe) -> Call:
    unused = [None] * (_MOST_LOOKUPS - len(op.lookups))
    tables = *(describe.matrix(table) for table, _ in op.lookups), *unused
    ids = *(describe.data(ids) for _, ids in op.lookups), *unused
    sizes = len(op.lookups), math.prod(out.shape[:-1])
    return Call("embed", (*tables, *ids, describe.data(out), describe.norm(op.norm), *sizes))


def _gather(op: ops.Gather, out: Tensor, describe: Describe) -> Call:
    return _embed(ops.Embed(((op.x, op.rows),)), out, describe)


_LOWERINGS: dict[type[ops.Op], Callable[[Any, Tensor, Describe], Call]] = {
    ops.Linear: _linear,
    ops.Attention: _attention,
    ops.Rotary: _rotary,
    ops.Normalize: _normalize,
    ops.Embed: _embed,
    ops.Gather: _gather,
}
