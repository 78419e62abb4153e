"""A mixture of experts, which takes the place of a block's MLP, or lies beside it."""

from dataclasses import dataclass

from warpnet.core.operands import Matrix, Norm
from warpnet.core.ops.experts import Clamp, Experts, Padding, Router
from warpnet.core.tensor import Tensor
from warpnet.models.layers.dense import Mlp
from warpnet.models.layers.stack import Forward


@dataclass(frozen=True)
class Mixture:
    """The constant arguments of the op `Experts`, and an MLP that every row takes as well."""

    router: Router
    up: Matrix
    down: Matrix
    activation: str | Clamp
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    shared: Mlp | None = None

    def __call__(self, x: Tensor, forward: Forward, *, pre_norm: Norm, residual: Tensor | None = None) -> Tensor:
        shared = self.shared.down(self.shared.up(x, pre_norm=pre_norm), dtype="float32") if self.shared else None
        weights = self.router, self.up, self.down, self.activation, self.up_bias, self.down_bias
        return Experts(x, pre_norm, *weights, shared, residual, _padding(forward)).run()


def _padding(forward: Forward) -> Padding | None:
    if forward.keep:  # the rows no longer follow the sequences, and any spare ones repeat a real one
        return None
    cache = next(iter(forward.caches.values()), None)
    return Padding(forward.sequences, cache.table.lengths if cache else None)
