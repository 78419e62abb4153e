"""Turns an op into a call of a kernel. Params are tuples, in the order in which csrc/cpu/reader.h reads them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from warpnet.backends.native.operands import ACTIVATION_CODES, Call, Describe, Locate, is_readable
from warpnet.core import ops
from warpnet.core.operands import POOLING_MODES
from warpnet.core.tensor import Tensor

_MOST_LOOKUPS = 3
_NO_WINDOW = 1 << 30


def has_kernel(op: ops.Op, results: Sequence[ops.Spec | Tensor]) -> bool:
    """Whether `lower` takes this op. Empty operands, and formats that have no kernel, are left to NumPy."""
    if len(results) != 1 or 0 in results[0].shape:
        return False
    if type(op) not in _LOWERINGS:
        from warpnet.backends.native import other_ops  # which a text encoder should not wait for

        return other_ops.has_kernel(op, results[0].dtype)
    if isinstance(op, ops.Linear):
        return is_readable(op.weight)
    if isinstance(op, ops.Embed):
        return len(op.lookups) <= _MOST_LOOKUPS and all(is_readable(table) for table, _ in op.lookups)
    if isinstance(op, ops.Attention):
        return op.qkv[-1].size > 0 and (op.rotation is None or op.cache is not None)
    if isinstance(op, ops.Pool):
        return len(op.modes) <= len(POOLING_MODES)
    return True


def lower(op: ops.Op, out: Tensor, locate: Locate) -> Call:
    """The call that writes the result of `op` to `out`."""
    if type(op) in _LOWERINGS:
        return _LOWERINGS[type(op)](op, out, Describe(locate))
    from warpnet.backends.native import other_ops

    return other_ops.LOWERINGS[type(op)](op, out, Describe(locate))


def _linear(op: ops.Linear, out: Tensor, describe: Describe) -> Call:
    tensors = map(describe.data, (op.x, op.bias, op.residual, out))
    operands = describe.matrix(op.weight), describe.norm(op.pre_norm), ACTIVATION_CODES[op.activation]
    return Call("linear", (*tensors, *operands, math.prod(out.shape[:-1]), bool(op.gated)))


def _attention(op: ops.Attention, out: Tensor, describe: Describe) -> Call:
    scores = op.scores
    params = (
        *(describe.columns(tensor, column) for tensor, column in op.operands()),
        *map(describe.data, (scores.bias, scores.sinks, out)),
        describe.sequences(op.cache.table.sequences if op.cache else op.sequences),
        describe.heads(op.heads),
        out.shape[0],
        min(tensor.shape[0] for tensor, _ in op.operands()[1:]),
        min(int(scores.window or _NO_WINDOW), _NO_WINDOW),
        0 if scores.bias is None else scores.bias.shape[1] // 2,
        op.scale,
        scores.cap,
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
    tables = tuple(describe.matrix(table) for table, _ in op.lookups)
    ids = tuple(describe.data(ids) for _, ids in op.lookups)
    sizes = len(op.lookups), math.prod(out.shape[:-1])
    return Call("embed", (tables, ids, describe.data(out), describe.norm(op.norm), *sizes))


def _gather(op: ops.Gather, out: Tensor, describe: Describe) -> Call:
    return _embed(ops.Embed(((op.x, op.rows),)), out, describe)


def _pool(op: ops.Pool, out: Tensor, describe: Describe) -> Call:
    operands = describe.data(op.x), describe.data(out), describe.sequences(op.sequences)
    return Call("pool", (*operands, *op.x.shape, len(op.modes), tuple(map(POOLING_MODES.index, op.modes))))


_LOWERINGS: dict[type[ops.Op], Callable[[Any, Tensor, Describe], Call]] = {
    ops.Linear: _linear,
    ops.Attention: _attention,
    ops.Rotary: _rotary,
    ops.Normalize: _normalize,
    ops.Embed: _embed,
    ops.Gather: _gather,
    ops.Pool: _pool,
}
