"""A decoder's attention to an encoder's output."""

from dataclasses import dataclass

from warpnet.core.operands import Norm
from warpnet.core.ops import cross_attention
from warpnet.core.tensor import Tensor
from warpnet.models.layers.dense import Projection
from warpnet.models.layers.stack import Forward


@dataclass(frozen=True)
class CrossAttention:
    """One projection to queries, attention to this `layer` of each sequence's encoded input, and one back."""

    layer: int
    queries: Projection
    out: Projection

    def __call__(self, x: Tensor, forward: Forward, *, residual: Tensor, pre_norm: Norm | None = None) -> Tensor:
        assert forward.encoded
        mixed = cross_attention.CrossAttention(self.queries(x, pre_norm=pre_norm), forward.encoded, self.layer).run()
        if forward.keep:
            mixed, residual = forward.keep(mixed), forward.keep(residual)
        return self.out(mixed, residual=residual)
