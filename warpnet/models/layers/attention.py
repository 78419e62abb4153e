"""Self-attention, with or without a cache."""

from dataclasses import dataclass
from functools import cached_property

from warpnet.core import ops
from warpnet.core.operands import Heads, Norm, RotaryTable, Rotation, Scores
from warpnet.core.paging import KVState
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models.layers.dense import Projection
from warpnet.models.layers.stack import Forward


@dataclass(frozen=True)
class SelfAttention:
    """One projection to queries, keys and values, attention, and one projection back."""

    heads: Heads
    qkv: Projection
    out: Projection
    scores: Scores = Scores()  # noqa: RUF009
    rope: RotaryTable | None = None
    """RoPE's table of cosines and sines. The next three norms apply to each head before it, and only along with it."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_eps: float | None = None

    def __post_init__(self) -> None:
        if self.rope is None and (self.query_norm or self.key_norm or self.value_eps is not None):
            raise UnsupportedError("a norm of each head is part of a rotation, so it needs a rotary table")

    @cached_property
    def state(self) -> KVState:
        """What the layer keeps between the steps of a decoder."""
        return KVState(self.heads, self.qkv.weight.dtype, self.scores.window)

    def __call__(self, x: Tensor, forward: Forward, *, residual: Tensor, pre_norm: Norm | None = None) -> Tensor:
        mixed = self.mix(self.qkv(x, pre_norm=pre_norm), forward)
        if forward.keep:
            mixed, residual = forward.keep(mixed), forward.keep(residual)
        return self.out(mixed, residual=residual)

    def mix(self, qkv: Tensor, forward: Forward) -> Tensor:
        """All that lies between the two projections."""
        rotation = None
        if self.rope is not None and forward.positions is not None:
            rotation = Rotation(forward.positions, self.rope, self.query_norm, self.key_norm, self.value_eps)
        cache = forward.caches[self.state] if forward.caches else None
        if rotation and not cache:  # with a cache, the kernel that writes to it rotates as well
            qkv, rotation = ops.Rotary(qkv, self.heads, rotation).run(), None
        return ops.Attention((qkv,), self.heads, forward.sequences, self.scores, rotation, cache).run()
