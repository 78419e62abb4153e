"""The encoder body and the classification head that every family shares."""

from dataclasses import dataclass

from warpnet.core import ops
from warpnet.core.operands import Heads, Matrix, Norm, Rotation, Scores, Sequences
from warpnet.core.tensor import Tensor


@dataclass(frozen=True)
class Projection:
    """The constant arguments of a `Linear`, or of a decoder's `Project`, whose weight alone may be quantised."""

    weight: Matrix
    bias: Tensor | None
    activation: str | None = None
    gated: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.Linear(x, self.weight, self.bias, self.activation, residual, self.gated).run()


@dataclass(frozen=True)
class Block:
    """Self-attention, then a two-layer MLP, each with a residual connection and a norm."""

    heads: Heads
    qkv: Projection
    out: Projection
    attention_norm: Norm | None
    up: Projection
    down: Projection
    mlp_norm: Norm | None
    window: int | None = None
    rotary_table: Tensor | None = None
    relative_bias: Tensor | None = None

    def attend(self, x: Tensor, sequences: Sequences, positions: Tensor | None) -> Tensor:
        """The heads' outputs, side by side."""
        qkv = self.qkv(x)
        if self.rotary_table is not None and positions is not None:
            qkv = ops.Rotary(qkv, self.heads, Rotation(positions, self.rotary_table)).run()
        return ops.Attention((qkv,), self.heads, sequences, Scores(window=self.window, bias=self.relative_bias)).run()


@dataclass(frozen=True)
class Encoder:
    """A stack of blocks. With a `final_norm` each norm precedes its sublayer; without, it follows the residual sum.

    The GPU folds a norm into the GEMMs on either side of it, which it recognises from this order of ops.
    """

    blocks: tuple[Block, ...]
    final_norm: Norm | None = None

    def __call__(
        self, x: Tensor, sequences: Sequences, positions: Tensor | None = None, *, first_only: bool = False
    ) -> Tensor:
        """Every row's last hidden state; or each sequence's first alone, which spares most of the last block."""
        for block in self.blocks:
            mixed = block.attend(_normalize(x, self.final_norm and block.attention_norm), sequences, positions)
            if first_only and block is self.blocks[-1]:
                mixed, x = (ops.Pool(rows, sequences, ("first",)).run().to(dtype=x.dtype) for rows in (mixed, x))
            x = block.out(mixed, x)
            if self.final_norm is None:
                x = _normalize(x, block.attention_norm)
                x = _normalize(block.down(block.up(x), x), block.mlp_norm)
            else:
                x = block.down(block.up(_normalize(x, block.mlp_norm)), x)
        return _normalize(x, self.final_norm)


@dataclass(frozen=True)
class Head:
    """Pools each sequence and classifies it, all in float32. `labels` names the columns, and may repeat a name."""

    labels: tuple[str, ...]
    classifier: Projection
    dense: Projection | None = None
    norm: Norm | None = None
    pooling: str = "first"

    def __call__(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        """Logits, `[sequences.count, len(labels)]`."""
        x = ops.Pool(hidden, sequences, (self.pooling,)).run()
        return self.classifier(_normalize(x if self.dense is None else self.dense(x), self.norm))


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else ops.Normalize(x, norm).run()
