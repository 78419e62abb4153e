"""The layers that treat each row alone."""

from dataclasses import dataclass

from warpnet.core import ops
from warpnet.core.operands import Matrix, Norm, Sequences
from warpnet.core.tensor import Tensor


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """`x` after `norm`, if there is one. A GPU folds it into the linear layers on either side where it can."""
    return x if norm is None else ops.Normalize(x, norm).run()


@dataclass(frozen=True)
class Projection:
    """A linear layer: the constant arguments of `ops.Linear`."""

    weight: Matrix
    bias: Tensor | None = None
    activation: str | None = None
    gated: bool = False

    def __call__(
        self,
        x: Tensor,
        *,
        pre_norm: Norm | None = None,
        residual: Tensor | None = None,
        dtype: str | None = None,
        single_use: bool = False,
    ) -> Tensor:
        """The result has the dtype of the `residual`, which is float32 in a decoder."""
        if residual is not None and residual.dtype != self.weight.dtype:
            dtype = residual.dtype
        return ops.Linear(
            x, self.weight, self.bias, self.activation, residual, self.gated, pre_norm, dtype, single_use
        ).run()

    def in_float32(self, x: Tensor) -> Tensor:
        """From float32 to float32. A 16-bit weight rounds `x`, and on many rows is far quicker than a float32 one."""
        return self(x.to(dtype=self.weight.dtype), dtype="float32")


@dataclass(frozen=True)
class Mlp:
    """Two projections. `up` holds the activation, and the gate's rows if there is one."""

    up: Projection
    down: Projection

    def __call__(self, x: Tensor, *, residual: Tensor, pre_norm: Norm | None = None) -> Tensor:
        return self.down(self.up(x, pre_norm=pre_norm, single_use=True), residual=residual)


@dataclass(frozen=True)
class Embedding:
    """The sum of a token's row and those of its position and type, then a norm, then a factor."""

    tokens: Matrix
    positions: Tensor | None = None
    types: Tensor | None = None
    norm: Norm | None = None
    dtype: str | None = None
    scale: float = 1.0

    def __call__(self, ids: Tensor, positions: Tensor | None, types: Tensor | None = None) -> Tensor:
        pairs = (self.tokens, ids), (self.positions, positions), (self.types, types)
        lookups = tuple((table, rows) for table, rows in pairs if table is not None and rows is not None)
        rows = ops.Embed(lookups, self.norm, self.dtype).run()
        return rows if self.scale == 1 else rows * self.scale


@dataclass(frozen=True)
class Head:
    """Pools each sequence and classifies it in float32. `labels` names the columns, and may repeat a name."""

    labels: tuple[str, ...]
    classifier: Projection
    dense: Projection | None = None
    norm: Norm | None = None
    pooling: str = "first"

    def __call__(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        """Logits, `[sequences.count, len(labels)]`."""
        x = self.pool(hidden, sequences)
        return self.classifier.in_float32(normalize(x if self.dense is None else self.dense(x), self.norm))

    def pool(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        """The float32 row that stands for each sequence."""
        return ops.Pool(hidden, sequences, (self.pooling,)).run()
