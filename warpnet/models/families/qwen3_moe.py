"""Qwen3-MoE: Qwen3's attention, and many small experts. The config may keep a plain MLP in some layers."""

from dataclasses import replace

from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.families.qwen import Block
from warpnet.models.layers.experts import Mixture
from warpnet.models.llama_style import LlamaParts
from warpnet.models.mixtures import MixtureBlock, MixtureSizes, read_counts, read_experts, read_router
from warpnet.models.settings import DecoderSettings, Defaults, nullable

_DEFAULTS = Defaults(151936, 2048, 6144, 32768, num_key_value_heads=4, layers=24)


def qwen3_moe(build: Builder) -> DecoderNetwork:
    """Qwen3-30B-A3B, Qwen3-235B-A22B and their coders."""
    config, settings = build.config, DecoderSettings(build.config, _DEFAULTS)
    sizes = MixtureSizes(*read_counts(config, 128, 8), settings.width, config.integer("moe_intermediate_size", 768))
    step, plain = config.integer("decoder_sparse_step", 1), config.values.get("mlp_only_layers") or []
    if not isinstance(plain, list) or not all(type(index) is int for index in plain):
        raise config.invalid("mlp_only_layers", "a list of layers' indices")
    window = nullable(config, "sliding_window", 4096) if config.flag("use_sliding_window", False) else None
    bias, renormalize = config.flag("attention_bias", False), config.flag("norm_topk_prob", False)
    parts = LlamaParts(build, settings)

    def block(index: int) -> Block | MixtureBlock:
        attention_norm, mlp_norm = parts.norm(index, "input_layernorm"), parts.norm(index, "post_attention_layernorm")
        attention = replace(
            parts.attention(index, window, qkv_bias=bias, out_bias=bias),
            query_norm=parts.norm(index, "self_attn.q_norm", settings.heads.size),
            key_norm=parts.norm(index, "self_attn.k_norm", settings.heads.size),
        )
        if index in plain or (index + 1) % step:
            return Block(attention_norm, attention, mlp_norm, parts.mlp(index))
        router = read_router(build, f"layers.{index}.mlp.gate", sizes, renormalize=renormalize)
        up, down = read_experts(build, f"layers.{index}.mlp.experts", sizes)
        return MixtureBlock(attention_norm, attention, mlp_norm, Mixture(router, up, down, settings.activation))

    return parts.network([block(index) for index in range(settings.layers)])
