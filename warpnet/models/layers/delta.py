"""The two layers that mix tokens in Qwen3.5: gated DeltaNet, and attention with an output gate."""

from dataclasses import dataclass
from functools import cached_property

from warpnet.core.operands import Norm
from warpnet.core.ops.delta import GatedDelta
from warpnet.core.ops.gates import ApplyGates, DropGates
from warpnet.core.recurrence import DeltaHeads, RecurrentState
from warpnet.core.tensor import Tensor
from warpnet.models.layers.attention import SelfAttention
from warpnet.models.layers.dense import Projection
from warpnet.models.layers.stack import Forward


@dataclass(frozen=True)
class DeltaNet:
    """Projections to the inputs of the op `GatedDelta`, its constant arguments, and one projection back."""

    heads: DeltaHeads
    inputs: tuple[Projection, ...]
    filters: Tensor
    log_rates: Tensor
    step_bias: Tensor
    norm: Norm
    out: Projection

    @cached_property
    def state(self) -> RecurrentState:
        """What the layer keeps between the steps of a decoder."""
        return RecurrentState(self.heads, self.out.weight.dtype)

    def __call__(self, x: Tensor, forward: Forward, *, residual: Tensor, pre_norm: Norm | None = None) -> Tensor:
        inputs = tuple(projection(x, pre_norm=pre_norm) for projection in self.inputs)
        weights, state = (self.filters, self.log_rates, self.step_bias), forward.slots.get(self.state)
        mixed = GatedDelta(inputs, self.heads, forward.sequences, *weights, self.norm, state).run()
        if forward.keep:
            mixed, residual = forward.keep(mixed), forward.keep(residual)
        return self.out(mixed, residual=residual)


@dataclass(frozen=True)
class GatedAttention(SelfAttention):
    """`qkv` gives each query head a gate as well, whose sigmoid multiplies the head's result."""

    def mix(self, qkv: Tensor, forward: Forward) -> Tensor:
        return ApplyGates(qkv, self.heads, super().mix(DropGates(qkv, self.heads).run(), forward)).run()
