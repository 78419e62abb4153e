"""SmolLM3: Llama's blocks, of which every fourth has no rotary positions."""

from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.families.llama import Block
from warpnet.models.llama_style import LlamaParts
from warpnet.models.settings import DecoderSettings, Defaults, nullable

_DEFAULTS = Defaults(128256, 2048, 11008, 32768, 4, rope_theta=2e6, tie_word_embeddings=True, heads=16, layers=36)


def smollm3(build: Builder) -> DecoderNetwork:
    """SmolLM3. With `use_sliding_window`, the layers without positions have a window."""
    config, settings = build.config, DecoderSettings(build.config, _DEFAULTS)
    bias, mlp_bias = (config.flag(key, False) for key in ("attention_bias", "mlp_bias"))
    window = nullable(config, "sliding_window", None) if config.flag("use_sliding_window", False) else None
    parts = LlamaParts(build, settings)

    def block(index: int) -> Block:
        rotates, sliding = _rotates(config, index), settings.is_sliding(index, window)
        if sliding is None:
            sliding = not rotates
        attention = parts.attention(index, window if sliding else None, qkv_bias=bias, out_bias=bias)
        return Block(
            parts.norm(index, "input_layernorm"),
            attention if rotates else replace(attention, rope=None),
            parts.norm(index, "post_attention_layernorm"),
            parts.mlp(index, bias=mlp_bias),
        )

    return parts.network([block(index) for index in range(settings.layers)])


def _rotates(config: Config, index: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does rotate."""
    if "no_rope_layers" not in config:
        return (index + 1) % config.integer("no_rope_layer_interval", 4) != 0
    flags = config.values["no_rope_layers"]
    if not isinstance(flags, list) or index >= len(flags) or flags[index] not in (0, 1):
        raise config.invalid("no_rope_layers", "a list with 0 or 1 for each of num_hidden_layers")
    return bool(flags[index])
