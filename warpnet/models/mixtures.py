"""Reads a mixture of experts, whether a checkpoint has tensors for each expert or stacks them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpnet.checkpoint import Config
from warpnet.core.operands import Matrix, Norm
from warpnet.core.ops.experts import MAX_ACTIVE_EXPERTS, MAX_EXPERTS, Router
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.layers import Forward, SelfAttention
from warpnet.models.layers.experts import Mixture
from warpnet.models.sources import Wanted

PARTS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MixtureBlock:
    """Llama's block, with experts in place of the MLP."""

    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mixture

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(x, forward, pre_norm=self.attention_norm, residual=x)
        return self.mlp(x, forward, pre_norm=self.mlp_norm, residual=x)


class MixtureSizes(NamedTuple):
    """Each row takes `active` of `count` experts, whose hidden layers are `inner` wide."""

    count: int  # type: ignore[assignment]
    active: int
    width: int
    inner: int


def read_counts(config: Config, count: int, active: int, active_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """The number of experts, and how many of them a token takes. The arguments are the family's defaults."""
    count_key = config.alias("num_local_experts", "num_experts")
    count, active = config.integer(count_key, count), config.integer(active_key, active)
    if active > count:
        raise config.invalid(active_key, f"at most the number of experts, {count}")
    for key, value, limit in (count_key, count, MAX_EXPERTS), (active_key, active, MAX_ACTIVE_EXPERTS):
        if value > limit:
            raise config.unsupported(key, f"the limit is {limit}")
    return count, active


def read_router(
    build: Builder,
    name: str,
    sizes: MixtureSizes,
    *,
    bias: bool = False,
    renormalize: bool = True,
    shared_gate: str | None = None,
) -> Router:
    """The layer `name`, joined by the layer of one row that gates a shared expert. A router is never quantised."""
    rows = {name: sizes.count} | ({shared_gate: 1} if shared_gate else {})
    parts = {f"{layer}.weight": (count, sizes.width) for layer, count in rows.items()}
    weight = build.source.tensor(Wanted(parts, build.dtype))
    shift = build.tensor(f"{name}.bias", sizes.count) if bias else None
    return Router(weight, sizes.active, shift, renormalize, gates_shared=bool(shared_gate))


def read_experts(
    build: Builder,
    name: str,
    sizes: MixtureSizes,
    *,
    parts: Sequence[str] = PARTS,
    stacks: Sequence[str] | None = None,
) -> tuple[Matrix, Matrix]:
    """The `up` and `down` of a `Mixture`, from the layers `name.INDEX.PART`.

    Or else from two `stacks`, `[count, 2 * inner, width]` with the gates' rows first, and `[count, width, inner]`.
    """
    count, _, width, inner = sizes
    first, second = stacks or (f"{name}.gate_up_proj", f"{name}.down_proj")
    up = _layers(name, count, parts[:2], (inner, width))
    down = _layers(name, count, parts[2:], (width, inner))
    for stack, shape, layers in (first, (count, 2 * inner, width), up), (second, (count, width, inner), down):
        if stack in build.weights:
            pieces = build.weights.claim(stack, shape).reshape(len(layers), -1, shape[2])
            build.weights.divide(stack, dict(zip(layers, pieces, strict=True)))
    return build.matrix(up), build.matrix(down)


def _layers(name: str, count: int, parts: Sequence[str], shape: tuple[int, int]) -> Mapping[str, tuple[int, int]]:
    return {f"{name}.{expert}.{part}.weight": shape for expert in range(count) for part in parts}
