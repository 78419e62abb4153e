"""Functions of tensors. Each takes any leading dimensions and returns a new tensor of its input's dtype and device."""

import math

from warpnet.core import checks as _checks
from warpnet.core import ops as _ops
from warpnet.core.operands import Heads, Norm, Scores, Sequences
from warpnet.core.tensor import Symbol, Tensor
from warpnet.errors import InputError

__all__ = [
    "attention",
    "embedding",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "linear",
    "matmul",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
    "tanh",
]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, where `weight` is `[out, in]`.

    With `gated`, the weight's first half of rows is a gate and the second an up projection, and
    `activation(gate) * up` takes the activation's place.
    """
    return _ops.Linear(x, weight, bias, activation, residual, gated).run()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, broadcasting leading dimensions as NumPy does."""
    return _ops.Matmul(a, b).run()


def gelu(x: Tensor) -> Tensor:
    """The exact GELU, `x * (1 + erf(x / sqrt(2))) / 2`."""
    return _ops.Map(x, activation="gelu").run()


def gelu_tanh(x: Tensor) -> Tensor:
    """The tanh approximation of GELU, which GPT-2 uses."""
    return _ops.Map(x, activation="gelu_tanh").run()


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return _ops.Map(x, activation="relu").run()


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _ops.Map(x, activation="silu").run()


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _ops.Map(x, activation="tanh").run()


def softmax(x: Tensor) -> Tensor:
    """Softmax over the last axis. A row of nothing but -inf gives zeros."""
    return _ops.Softmax(x).run()


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5, *, residual: Tensor | None = None
) -> Tensor:
    """LayerNorm of `x + residual` over the last axis."""
    return _ops.Normalize(x, Norm("layer", eps, weight, bias), residual).run()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None) -> Tensor:
    """RMSNorm of `x + residual` over the last axis."""
    return _ops.Normalize(x, Norm("rms", eps, weight), residual).run()


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` that int32 `ids` name. The ids are read back to check their range."""
    op = _ops.Embed(((weight, ids),))
    op.check()
    if not isinstance(ids._memory, Symbol):  # warpnet.graph checks recorded ids at each replay
        _checks.ids_in_range("embedding", ids.numpy(), weight.shape[0])
    return op.run()


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None, window: int | None = None
) -> Tensor:
    """Scaled dot-product attention over `[batch, seq, heads, dim]`; `k` and `v` may have fewer heads.

    `scale` defaults to `1 / sqrt(dim)`. A query sees the keys less than `window` positions away, and if `causal` only
    those up to its own position. When the lengths differ, the last query lines up with the last key. A query that
    sees no key gives zeros.
    """
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        _checks.tensor("attention", name, tensor, min_ndim=3)
    if k.shape != v.shape or q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise InputError(
            f"attention: q {q.shape}, k {k.shape} and v {v.shape} must be [batch, seq, heads, dim] "
            "with one batch and dim, and k shaped like v"
        )
    rows = tuple(t.reshape(math.prod(t.shape[:-2]), t.shape[-2] * t.shape[-1]) for t in (q, k, v))
    heads = Heads(q.shape[-2], k.shape[-2], q.shape[-1])
    sequences = Sequences(math.prod(q.shape[:-3]))
    return _ops.Attention(rows, heads, sequences, Scores(scale, bool(causal), window)).run().reshape(q.shape)
