"""Phi-3 and Phi-4: projections that are stored fused, LongRoPE, and heads of which only a part may rotate."""

from dataclasses import dataclass

from warpnet.core.operands import Norm
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers import Forward, Mlp, SelfAttention
from warpnet.models.llama_style import LlamaParts
from warpnet.models.settings import DecoderSettings, Defaults

_DEFAULTS = Defaults(32064, 3072, 8192, 4096, rms_norm_eps=1e-5)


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


def phi3(build: Builder) -> DecoderNetwork:
    """Phi-3 and Phi-4."""
    settings = DecoderSettings(build.config, _DEFAULTS)
    window, parts = settings.window_of_all_layers(None), LlamaParts(build, settings, phi=True)

    def block(index: int) -> Block:
        return Block(
            parts.norm(index, "input_layernorm"),
            parts.attention(index, window, joined=True),
            parts.norm(index, "post_attention_layernorm"),
            parts.mlp(index, joined=True),
        )

    return parts.network([block(index) for index in range(settings.layers)])
