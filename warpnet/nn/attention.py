"""Multi-head attention."""

import math

import numpy as np

from warpnet import ops
from warpnet.convert import tensor
from warpnet.core import checks
from warpnet.core.operands import MAX_HEAD_SIZE, Heads, Scores, Sequences
from warpnet.core.ops import Attention
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, UnsupportedError
from warpnet.nn.layers import Linear, require_sizes
from warpnet.nn.module import Module


class MultiheadAttention(Module):
    """Attention over `[batch, seq, embed_dim]`, with the parameters of PyTorch's layer of this name.

    It returns the output alone: the attention weights are never formed. `causal` and `window` are as in
    `warpnet.ops.attention`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        bias: bool = True,
        causal: bool = False,
        window: int | None = None,
        batch_first: bool = True,
    ) -> None:
        require_sizes("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads or embed_dim // num_heads > MAX_HEAD_SIZE:
            raise InputError(
                f"MultiheadAttention: width {embed_dim} must divide into {num_heads} heads of at most {MAX_HEAD_SIZE}"
            )
        if not batch_first:
            raise UnsupportedError("MultiheadAttention: batch_first=False is not supported; pass [batch, seq, width]")
        self.embed_dim, self.num_heads, self.causal, self.window = embed_dim, num_heads, causal, window
        self.in_proj_weight = Linear(embed_dim, 3 * embed_dim, bias=False).weight
        self.in_proj_bias = tensor(np.zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        causal: bool | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`key` defaults to `query`, `value` to `key` and `causal` to the layer's; `residual` is added at the end."""
        key = query if key is None else key
        value = key if value is None else value
        causal = bool(self.causal if causal is None else causal)
        for name, x in (("query", query), ("key", key), ("value", value)):
            if checks.tensor("MultiheadAttention", name, x, min_ndim=2).shape[-1] != self.embed_dim:
                raise InputError(f"MultiheadAttention: {name} must be [batch, seq, {self.embed_dim}], got {x.shape}")
        heads = Heads(self.num_heads, self.num_heads, self.embed_dim // self.num_heads)
        if query is key is value:
            joined = ops.linear(query.reshape(-1, self.embed_dim), self.in_proj_weight, self.in_proj_bias)
            sequences = Sequences(math.prod(query.shape[:-2]))
            mixed = Attention((joined,), heads, sequences, Scores(causal=causal, window=self.window)).run()
        else:
            q, k, v = (self._project(x, part, heads) for part, x in enumerate((query, key, value)))
            mixed = ops.attention(q, k, v, causal=causal, window=self.window)
        return self.out_proj.forward(mixed.reshape(query.shape), residual=residual)

    def _project(self, x: Tensor, part: int, heads: Heads) -> Tensor:
        rows = part * self.embed_dim, (part + 1) * self.embed_dim
        bias = None if self.in_proj_bias is None else self.in_proj_bias.rows(*rows)
        return ops.linear(x, self.in_proj_weight.rows(*rows), bias).reshape(*x.shape[:-1], heads.count, heads.size)
