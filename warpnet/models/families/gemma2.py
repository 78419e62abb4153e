"""Gemma 2: norms on both sides of each branch, a window in every other layer, and soft caps on scores and logits."""

from dataclasses import replace

from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.gemma_style import DEFAULTS, Block, GemmaParts, read_cap
from warpnet.models.settings import SLIDING


def gemma2(build: Builder) -> DecoderNetwork:
    """Gemma 2, from 2B to 27B."""
    config = build.config
    if config.flag("use_bidirectional_attention", False):
        raise config.unsupported("use_bidirectional_attention", "set is_causal to false in its place")
    scale, cap = config.positive("query_pre_attn_scalar", 256) ** -0.5, read_cap(config, "attn_logit_softcapping", 50)
    window, parts = config.integer("sliding_window", 4096), GemmaParts(build, DEFAULTS, norm_offset=1)
    heads = parts.settings.heads
    table = parts.rotary_table(config, heads.size, 10_000)

    def block(index: int, kind: str) -> Block:
        attention = parts.attention(index, heads, table, window if kind == SLIDING else None, scale)
        return parts.block(index, replace(attention, scores=replace(attention.scores, cap=cap)))

    blocks = [block(*layer) for layer in enumerate(parts.kinds(2))]
    return parts.network(blocks, read_cap(config, "final_logit_softcapping", 30))
