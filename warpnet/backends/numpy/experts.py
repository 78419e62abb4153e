"""What a mixture of experts computes."""

import numpy as np

from warpnet.backends.numpy.activations import activate
from warpnet.backends.numpy.quantized import multiply
from warpnet.backends.numpy.rows import Read, linear, normalize, upcast
from warpnet.core.dtypes import Array, rounded
from warpnet.core.operands import Matrix, Quantized
from warpnet.core.ops.experts import Clamp, Experts, Router
from warpnet.core.tensor import Tensor


def experts(op: Experts, read: Read) -> Array:
    """Each expert works once, on all the rows that chose it."""
    logits, width = linear(op.logits, read), op.x.shape[1]
    ids, shares = route(logits, op.router, read)
    x = rounded(normalize(read(op.x), op.pre_norm, read), op.up.dtype)
    results = np.empty((*ids.shape, width), np.float32)
    for expert in np.unique(ids).tolist():
        rows, slots = np.nonzero(ids == expert)
        hidden = gated(_project(x[rows], op.up, op.up_bias, expert, 2 * op.inner, read), op.activation)
        results[rows, slots] = _project(rounded(hidden, op.up.dtype), op.down, op.down_bias, expert, width, read)
    out: Array = (results * shares[..., None]).sum(1)
    if op.shared is not None:
        out += read(op.shared) / (1 + np.exp(-logits[:, -1:]) if op.router.gates_shared else 1)
    return out if op.residual is None else out + read(op.residual)


def route(logits: Array, router: Router, read: Read) -> tuple[Array, Array]:
    """Each row's experts and their shares, both `[rows, active]`."""
    logits = logits[:, : router.experts]
    ids = np.argsort(-logits, axis=1, kind="stable")[:, : router.active]
    powers = np.exp(logits - logits.max(1, keepdims=True))
    shares = np.take_along_axis(powers, ids, axis=1)
    shares /= (shares if router.renormalize else powers).sum(1, keepdims=True)
    shares[~np.isfinite(logits).all(1)] = np.nan
    return ids, shares if router.scales is None else shares * read(router.scales)[ids]


def _project(x: Array, stack: Matrix, bias: Tensor | None, expert: int, rows: int, read: Read) -> Array:
    """`x` through one expert's `rows` rows of `stack`."""
    own = slice(expert * rows, (expert + 1) * rows)
    if isinstance(stack, Quantized):  # whose blocks of rows may straddle experts
        height = stack.format.block_rows
        blocks, skipped = read(stack.data)[own.start // height : -(-own.stop // height)], own.start % height
        y: Array = multiply(x, blocks, stack)[:, skipped : skipped + rows]
    else:
        y = x @ upcast(read(stack)[own]).T
    return y if bias is None else y + upcast(read(bias)[own])


def gated(both: Array, activation: str | Clamp) -> Array:
    """An expert's hidden layer, from its gate and its up projection side by side."""
    gate, up = np.split(both, 2, axis=1)
    if isinstance(activation, Clamp):
        limit, alpha = activation
        gate = np.minimum(gate, limit)
        gate, up = gate / (1 + np.exp(-alpha * gate)), up.clip(-limit, limit) + 1
    else:
        activate(gate, activation)
    hidden: Array = gate * up
    return hidden
