"""Fits each expert's second matrix to its own hidden layer, on the tokens that chose it."""

import numpy as np

from warpnet.backends.numpy.experts import gated, route
from warpnet.core import ops
from warpnet.core.dtypes import Array
from warpnet.core.ops.experts import Experts
from warpnet.core.tensor import Tensor

_MOST_TOKENS = 64  # for each expert
_PRIOR_TOKENS = 8  # to which all columns matter alike. They decide for an expert that few tokens reach, or none


def hidden_importance(op: Experts, up: Tensor) -> Array:
    """`[experts, inner]`: the mean square of each hidden unit, with `up` unquantised. Each token counts alike."""
    ids, _ = route(op.logits.run().numpy(), op.router, Tensor.numpy)
    importance = np.ones((op.router.experts, op.inner), np.float32)
    for expert in np.unique(ids).tolist():
        tokens = np.flatnonzero((ids == expert).any(1)).astype(np.int32)
        tokens = tokens[:: -(-len(tokens) // _MOST_TOKENS)]
        rows = expert * 2 * op.inner, (expert + 1) * 2 * op.inner
        x = ops.Gather(op.x, op.x._backend.upload(tokens.copy())).run()
        bias = None if op.up_bias is None else op.up_bias.rows(*rows)
        with np.errstate(all="ignore"):
            both = ops.Linear(x, up.rows(*rows), bias, pre_norm=op.pre_norm, dtype="float32").run().numpy()
            squares = gated(both, op.activation) ** 2
            squares /= squares.mean(1, keepdims=True) + 1e-20
        importance[expert] = (squares.sum(0) + _PRIOR_TOKENS) / (len(tokens) + _PRIOR_TOKENS)
    return importance
