"""Layers with parameters. They start in float32 on the CPU, with random values as PyTorch's do."""

import numbers
from collections.abc import Sequence

import numpy as np

from warpnet import ops
from warpnet.convert import tensor
from warpnet.core import checks
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError
from warpnet.nn.module import Module


def require_sizes(layer: str, **sizes: object) -> None:
    """Each of `sizes` must be a positive integer."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < 1:
            raise InputError(f"{layer}: {name} must be a positive integer, got {size!r}")


def uniform(bound: float, *shape: int) -> Tensor:
    """Random values from `-bound` to `bound`."""
    return tensor(bound * (2 * np.random.default_rng().random(shape, np.float32) - 1))


class Linear(Module):
    """`x @ weight.T + bias`, where `weight` is `[out_features, in_features]`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        require_sizes("Linear", in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform(in_features**-0.5, out_features, in_features)
        self.bias = uniform(in_features**-0.5, out_features) if bias else None

    def forward(self, x: Tensor, *, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        """`activation(x @ weight.T + bias) + residual`, as one op."""
        return ops.linear(x, self.weight, self.bias, activation=activation, residual=residual)


class _Norm(Module):
    def __init__(self, normalized_shape: int | Sequence[int], eps: float, affine: bool) -> None:
        layer = type(self).__name__
        axes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if len(axes) != 1:
            raise InputError(f"{layer}: only the last axis is normalised, not {normalized_shape}; reshape to one axis")
        require_sizes(layer, normalized_shape=axes[0])
        checks.finite(layer, "eps", eps, minimum=0)
        self.width, self.eps = axes[0], eps
        self.weight = tensor(np.ones(self.width)) if affine else None

    def _checked(self, x: Tensor) -> Tensor:
        if checks.tensor(type(self).__name__, "x", x, min_ndim=1).shape[-1] != self.width:
            raise InputError(f"{type(self).__name__}: the last axis of x must be {self.width}, got shape {x.shape}")
        return x


class LayerNorm(_Norm):
    """LayerNorm over the last axis."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.bias = tensor(np.zeros(self.width)) if elementwise_affine and bias else None

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """The norm of `x + residual`, as one op."""
        return ops.layer_norm(self._checked(x), self.weight, self.bias, self.eps, residual=residual)


class RMSNorm(_Norm):
    """RMSNorm over the last axis. The default `eps` is 1e-6, where PyTorch's depends on the dtype."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-6, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """The norm of `x + residual`, as one op."""
        return ops.rms_norm(self._checked(x), self.weight, self.eps, residual=residual)


class Embedding(Module):
    """A table, `weight`, of `num_embeddings` rows."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        require_sizes("Embedding", num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = tensor(np.random.default_rng().standard_normal((num_embeddings, embedding_dim), np.float32))

    def forward(self, ids: Tensor) -> Tensor:
        """The rows that int32 `ids` name."""
        return ops.embedding(ids, self.weight)
