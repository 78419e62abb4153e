"""Llama: rotary positions, RMS norms, grouped heads and a gated MLP. Mistral is the same with a sliding window."""

from dataclasses import dataclass

from warpnet.core.operands import Norm
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers import Forward, Mlp, SelfAttention
from warpnet.models.llama_style import LlamaParts
from warpnet.models.settings import DecoderSettings, Defaults

_MISTRAL = Defaults(32000, 4096, 14336, 131072, num_key_value_heads=8)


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


def llama(build: Builder) -> DecoderNetwork:
    """Llama 1 to 3, and SmolLM."""
    bias, mlp_bias = (build.config.flag(key, False) for key in ("attention_bias", "mlp_bias"))
    return _network(build, DecoderSettings(build.config, Defaults()), None, bias=bias, mlp_bias=mlp_bias)


def mistral(build: Builder) -> DecoderNetwork:
    """Mistral."""
    settings = DecoderSettings(build.config, _MISTRAL)
    return _network(build, settings, settings.window_of_all_layers(4096), bias=False, mlp_bias=False)


def _network(
    build: Builder, settings: DecoderSettings, window: int | None, *, bias: bool, mlp_bias: bool
) -> DecoderNetwork:
    parts = LlamaParts(build, settings)

    def block(index: int) -> Block:
        return Block(
            parts.norm(index, "input_layernorm"),
            parts.attention(index, window, qkv_bias=bias, out_bias=bias),
            parts.norm(index, "post_attention_layernorm"),
            parts.mlp(index, bias=mlp_bias),
        )

    return parts.network([block(index) for index in range(settings.layers)])
