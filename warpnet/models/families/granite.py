"""Granite: Llama's blocks, or blocks with experts, with multipliers on the embedding, scores, branches and logits.

With `r` as the multiplier of the branches, the residual stream here is Granite's divided by `r`. A branch then adds to
it plainly, and an RMS norm gives the same result once its epsilon is divided by `r` squared.
"""

from collections.abc import Callable
from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.families.llama import Block
from warpnet.models.layers import Mlp
from warpnet.models.layers.experts import Mixture
from warpnet.models.llama_style import LlamaParts
from warpnet.models.mixtures import MixtureBlock, MixtureSizes, read_counts, read_experts, read_router
from warpnet.models.settings import FULL, DecoderSettings, Defaults


def granite(build: Builder) -> DecoderNetwork:
    """The dense models of Granite 3."""
    bias = build.config.flag("mlp_bias", False)
    return _network(build, DecoderSettings(build.config, Defaults()), lambda parts, index: parts.mlp(index, bias=bias))


def granite_moe(build: Builder) -> DecoderNetwork:
    """The mixtures of experts of Granite 3."""
    settings = DecoderSettings(build.config, Defaults())
    sizes = MixtureSizes(*read_counts(build.config, 8, 2), settings.width, settings.intermediate_size)

    def mixture(_: LlamaParts, index: int) -> Mixture:
        name = f"layers.{index}.block_sparse_moe"
        router, stacks = f"{name}.router", None  # as newer saves have them
        if f"{router}.layer.weight" in build.weights:
            router, stacks = f"{router}.layer", (f"{name}.input_linear.weight", f"{name}.output_linear.weight")
        up, down = read_experts(build, f"{name}.experts", sizes, stacks=stacks)
        return Mixture(read_router(build, router, sizes), up, down, settings.activation)

    return _network(build, settings, mixture)


def granite_hybrid(build: Builder) -> DecoderNetwork:
    """The models of Granite 4 that have neither Mamba layers nor experts, but only the MLP that experts would share."""
    config, settings = build.config, DecoderSettings(build.config, Defaults())
    if config.integer("num_local_experts", 8, minimum=0):
        raise config.unsupported("num_local_experts", "it runs Granite 4 without experts, where this is 0")
    kinds = config.texts("layer_types")
    if len(kinds) != settings.layers or not set(kinds) <= {"attention", FULL}:
        raise config.unsupported("layer_types", "it runs no Mamba layers, so every layer must be 'attention'")
    config.choice("position_embedding_type", ("rope",), "nope")
    config.choice("normalization_function", ("rmsnorm",), "rmsnorm")
    width, inner = settings.width, config.integer("shared_intermediate_size", 1024)

    def mlp(_: LlamaParts, index: int) -> Mlp:
        name, activation = f"layers.{index}.shared_mlp", settings.activation
        up = build.linear({f"{name}.input_linear": 2 * inner}, width, bias=False, activation=activation, gated=True)
        return Mlp(up, build.linear({f"{name}.output_linear": width}, inner, bias=False))

    return _network(build, settings, mlp)


def _multiplier(config: Config, key: str) -> float:
    if not 1e-4 <= (value := config.positive(key, 1.0)) <= 1e4:
        raise config.unsupported(key, "multipliers may be from 0.0001 to 10,000")
    return value


def _network(
    build: Builder, settings: DecoderSettings, read_mlp: Callable[[LlamaParts, int], Mlp | Mixture]
) -> DecoderNetwork:
    config, bias = build.config, build.config.flag("attention_bias", False)
    embedding, scores, branch = (
        _multiplier(config, f"{name}_multiplier") for name in ("embedding", "attention", "residual")
    )
    settings.eps /= branch**2
    parts = LlamaParts(build, settings)

    def block(index: int) -> Block | MixtureBlock:
        attention = parts.attention(index, qkv_bias=bias, out_bias=bias)
        rest = (
            parts.norm(index, "input_layernorm"),
            replace(attention, scores=replace(attention.scores, scale=scores)),
            parts.norm(index, "post_attention_layernorm"),
        )
        mlp = read_mlp(parts, index)
        return Block(*rest, mlp) if isinstance(mlp, Mlp) else MixtureBlock(*rest, mlp)

    blocks = [block(index) for index in range(settings.layers)]
    network = parts.network(blocks, logit_scale=1 / _multiplier(config, "logits_scaling"))
    return replace(network, embedding=replace(network.embedding, scale=embedding / branch))
