"""Ministral 3: Llama's blocks with YaRN, alone or as the text model of a multimodal checkpoint.

Its queries grow by a step after every `original_max_position_embeddings` tokens. No op scales by position, so the
context here ends before the first step.
"""

from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.families.llama import Block
from warpnet.models.llama_style import LlamaParts
from warpnet.models.multimodal import text_model
from warpnet.models.settings import DecoderSettings, Defaults

_DEFAULTS = Defaults(131072, 4096, 14336, 262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5, layers=34)


def ministral3(build: Builder) -> DecoderNetwork:
    """Ministral 3's text model."""
    config, settings = build.config, DecoderSettings(build.config, _DEFAULTS)
    rotary = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")
    longest = rotary.integer("original_max_position_embeddings") if rotary.number("llama_4_scaling_beta") else None
    window, parts = settings.window_of_all_layers(None), LlamaParts(build, settings, longest=longest)

    def block(index: int) -> Block:
        return Block(
            parts.norm(index, "input_layernorm"),
            parts.attention(index, window),
            parts.norm(index, "post_attention_layernorm"),
            parts.mlp(index),
        )

    return parts.network([block(index) for index in range(settings.layers)])


def mistral3(build: Builder) -> DecoderNetwork:
    """The multimodal checkpoint, whose vision tower is left unread."""
    build.config.section("text_config").choice("model_type", ("ministral3",), "mistral")
    return ministral3(text_model(build, "ministral3", ("vision_tower.", "multi_modal_projector."), tied=True))
