"""Qwen: a sliding window in chosen layers. Qwen2 has biases on queries, keys and values; Qwen3 a norm on each head."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from warpnet.core.operands import Norm
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers import Forward, Mlp, SelfAttention
from warpnet.models.llama_style import LlamaParts
from warpnet.models.settings import DecoderSettings, Defaults, nullable

_QWEN2 = Defaults(151936, 4096, 22016, 32768, num_key_value_heads=32)
_QWEN3 = _QWEN2._replace(head_dim=128)


@dataclass(frozen=True)
class Block:
    """Each sublayer reads the residual stream through a norm, and adds to it."""

    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(x, forward, pre_norm=self.attention_norm, residual=x)
        return self.mlp(x, pre_norm=self.mlp_norm, residual=x)


def qwen2(build: Builder) -> DecoderNetwork:
    """Qwen2 and Qwen2.5."""
    settings = DecoderSettings(build.config, _QWEN2)
    parts = LlamaParts(build, settings)

    def attention(index: int) -> SelfAttention:
        return parts.attention(index, _window(build, settings, index), qkv_bias=True)

    return _network(parts, settings.layers, attention)


def qwen3(build: Builder) -> DecoderNetwork:
    """Qwen3."""
    settings, bias = DecoderSettings(build.config, _QWEN3), build.config.flag("attention_bias", False)
    parts = LlamaParts(build, settings)

    def attention(index: int) -> SelfAttention:
        return replace(
            parts.attention(index, _window(build, settings, index), qkv_bias=bias, out_bias=bias),
            query_norm=parts.norm(index, "self_attn.q_norm", settings.heads.size),
            key_norm=parts.norm(index, "self_attn.k_norm", settings.heads.size),
        )

    return _network(parts, settings.layers, attention)


def _network(parts: LlamaParts, layers: int, attention: Callable[[int], SelfAttention]) -> DecoderNetwork:
    def block(index: int) -> Block:
        attention_norm, mlp_norm = parts.norm(index, "input_layernorm"), parts.norm(index, "post_attention_layernorm")
        return Block(attention_norm, attention(index), mlp_norm, parts.mlp(index))

    return parts.network([block(index) for index in range(layers)])


def _window(build: Builder, settings: DecoderSettings, index: int) -> int | None:
    config = build.config
    window = nullable(config, "sliding_window", 4096) if config.flag("use_sliding_window", False) else None
    sliding = settings.is_sliding(index, window)
    if sliding is None:
        sliding = index >= config.integer("max_window_layers", 28, minimum=0)
    return window if sliding else None
