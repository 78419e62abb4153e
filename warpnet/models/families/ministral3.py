"""Ministral 3: Llama's blocks with YaRN, alone or as the text model of a multimodal checkpoint.

Its queries grow by a step after every `original_max_position_embeddings` tokens.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from warpnet.core import ops
from warpnet.core.operands import Heads
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.families.llama import Block
from warpnet.models.layers import Forward, SelfAttention
from warpnet.models.llama_style import LlamaParts
from warpnet.models.multimodal import text_model
from warpnet.models.settings import DecoderSettings, Defaults

_DEFAULTS = Defaults(131072, 4096, 14336, 262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5, layers=34)
_BETA = "llama_4_scaling_beta"
_VECTOR = 8  # a GPU multiplies rows of this many 16-bit numbers without repacking them


@dataclass(frozen=True, eq=False)
class Growth:
    """The factor of each column of queries, keys and values at each position, as the product of two thin tables."""

    period: int
    by_position: Tensor
    """Each row starts with the queries' factor, and then 1."""
    by_column: Tensor
    """Each row picks one of those two."""
    _factors: WeakKeyDictionary[Tensor, Tensor] = field(default_factory=WeakKeyDictionary)

    def factors(self, positions: Tensor) -> Tensor:
        """Computed once for all the layers of a pass."""
        if positions not in self._factors:
            rows = ops.Embed(((self.by_position, positions),)).run()
            self._factors[positions] = ops.Linear(rows, self.by_column).run()
        return self._factors[positions]


@dataclass(frozen=True, kw_only=True)
class GrowingAttention(SelfAttention):
    """A pass that has no room for a sequence long enough to grow does none of the work."""

    growth: Growth

    def mix(self, qkv: Tensor, forward: Forward) -> Tensor:
        longest = forward.caches[self.state].table.pages.size * PAGE_TOKENS if forward.caches else qkv.shape[0]
        if longest > self.growth.period and forward.positions is not None:
            qkv *= self.growth.factors(forward.positions)
        return super().mix(qkv, forward)


def ministral3(build: Builder) -> DecoderNetwork:
    """Ministral 3's text model."""
    settings = DecoderSettings(build.config, _DEFAULTS)
    window, parts = settings.window_of_all_layers(None), LlamaParts(build, settings)
    # These come first, since they check the heads' sizes, by which the growth is allocated.
    attentions = [parts.attention(index, window) for index in range(settings.layers)]
    growth = _read_growth(build, settings.heads, parts.table.shape[0])

    def block(index: int) -> Block:
        attention = attentions[index]
        return Block(
            parts.norm(index, "input_layernorm"),
            GrowingAttention(**vars(attention), growth=growth) if growth else attention,
            parts.norm(index, "post_attention_layernorm"),
            parts.mlp(index),
        )

    return parts.network([block(index) for index in range(settings.layers)])


def mistral3(build: Builder) -> DecoderNetwork:
    """The multimodal checkpoint, whose vision tower is left unread."""
    build.config.section("text_config").choice("model_type", ("ministral3",), "mistral")
    return ministral3(text_model(build, "ministral3", ("vision_tower.", "multi_modal_projector."), tied=True))


def _read_growth(build: Builder, heads: Heads, positions: int) -> Growth | None:
    config = build.config
    rotary = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")
    if not (beta := rotary.number(_BETA)):
        return None
    if rotary.text(kind := rotary.alias("rope_type", "type"), "") == "longrope":
        raise rotary.unsupported(kind, "this family has no long factors")
    period = rotary.integer("original_max_position_embeddings")
    by_position = np.ones((positions, _VECTOR), np.float32)
    by_position[:, 0] += beta * np.log1p(np.arange(positions) // period)
    by_column = np.eye(_VECTOR, dtype=np.float32)[np.repeat([0, 1, 1], heads.widths)]
    return Growth(period, build.upload(_BETA, by_position), build.upload(_BETA, by_column))
