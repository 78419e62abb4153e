"""Gemma 3 and EmbeddingGemma: Gemma 2's block, with norms on queries and keys in place of the cap on their scores.

Five layers with a window come before each that sees everything, and the two kinds rotate at their own speeds.
"""

from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.gemma_style import DEFAULTS, Block, GemmaParts, read_cap, rotary_settings
from warpnet.models.multimodal import text_model
from warpnet.models.settings import FULL, SLIDING

_DEFAULTS = DEFAULTS._replace(vocab_size=262208, max_position_embeddings=131072)


def gemma3_text(build: Builder) -> DecoderNetwork:
    """The sizes that take only text, and EmbeddingGemma."""
    return _network(build, read_cap(build.config, "final_logit_softcapping"))


def gemma3(build: Builder) -> DecoderNetwork:
    """The multimodal checkpoint, whose vision tower is left unread. Its class in transformers caps no logits."""
    towers = [f"{prefix}{name}." for prefix in ("", "model.") for name in ("vision_tower", "multi_modal_projector")]
    return _network(text_model(build, "gemma3_text", towers, tied=True), None)


def _network(build: Builder, logit_cap: float | None) -> DecoderNetwork:
    config, both_ways = build.config, build.config.flag("use_bidirectional_attention", False)
    window = config.integer("sliding_window", 4096, minimum=1 + both_ways) // (2 if both_ways else 1)  # on each side
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    parts = GemmaParts(build, _DEFAULTS, norm_offset=1, **({"is_causal": False} if both_ways else {}))
    heads, kinds = parts.settings.heads, parts.kinds(config.integer("sliding_window_pattern", 6))
    thetas = {SLIDING: config.positive("rope_local_base_freq", 10_000), FULL: config.positive("rope_theta", 1_000_000)}
    tables = {kind: parts.rotary_table(_rotary(config, kind), heads.size, thetas[kind]) for kind in set(kinds)}

    def block(index: int, kind: str) -> Block:
        attention = parts.attention(index, heads, tables[kind], window if kind == SLIDING else None, scale)
        query_norm, key_norm = (parts.norm(f"layers.{index}.self_attn.{part}_norm", heads.size) for part in "qk")
        return parts.block(index, replace(attention, query_norm=query_norm, key_norm=key_norm))

    return parts.network([block(*layer) for layer in enumerate(kinds)], logit_cap)


def _rotary(config: Config, kind: str) -> Config:
    """Older configs state one `rope_scaling`, which is for the layers without a window."""
    own = rotary_settings(config, kind)
    if kind == FULL and config.section("rope_scaling").values:
        merged = own.values | config.section("rope_scaling").values
        return Config({"rope_scaling": merged}, config.source)
    return Config({"rope_parameters": own.values}, config.source)
