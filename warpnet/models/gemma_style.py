"""Reads the parts that Gemma's generations share, and holds the block that they build on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from warpnet.checkpoint import Config
from warpnet.core.operands import Heads, Norm, RotaryTable
from warpnet.core.ops.post_norm import PostNorm
from warpnet.core.tensor import Tensor
from warpnet.models import layers
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork, assemble, read_vocabulary
from warpnet.models.layers import Forward, Mlp, SelfAttention, rope
from warpnet.models.llama_style import projection_names
from warpnet.models.settings import FULL, SLIDING, DecoderSettings, Defaults, layer_type

DEFAULTS = Defaults(256000, 2304, 9216, 8192, 4, 256, tie_word_embeddings=True, heads=8, layers=26)
"""Gemma 2's."""


@dataclass(frozen=True)
class Block:
    """Each branch has a norm before it, and another before its result joins the residual stream."""

    attention_norm: Norm
    attention: SelfAttention
    post_attention_norm: Norm
    mlp_norm: Norm
    mlp: Mlp
    post_mlp_norm: Norm

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attend(x, self.attention.qkv(x, pre_norm=self.attention_norm), forward)
        return PostNorm(self.feed_forward(x), self.post_mlp_norm, x).run()

    def attend(self, x: Tensor, qkv: Tensor, forward: Forward) -> Tensor:
        """The residual stream after attention, given its projection."""
        mixed = self.attention.mix(qkv, forward)
        if forward.keep:
            mixed, x = forward.keep(mixed), forward.keep(x)
        return PostNorm(self.attention.out(mixed, dtype="float32"), self.post_attention_norm, x).run()

    def feed_forward(self, x: Tensor) -> Tensor:
        """The MLP's result in float32, since it may be beyond float16's range until its norm."""
        return self.mlp.down(self.mlp.up(x, pre_norm=self.mlp_norm), dtype="float32")


class GemmaParts:
    """Every norm's weight gains `norm_offset`. `overrides` take the place of the config's settings."""

    def __init__(self, build: Builder, defaults: Defaults, norm_offset: float, **overrides: object) -> None:
        activation = build.config.text("hidden_activation", "gelu_pytorch_tanh")
        self.config = config = build.config.overridden({"hidden_act": activation, **overrides})
        self.build, self._norm_offset = replace(build, config=config), norm_offset
        self.settings = settings = DecoderSettings(config, defaults)
        self._vocabulary = read_vocabulary(
            self.build, "embed_tokens.weight", settings.vocab_size, settings.width, tied=True
        )

    def kinds(self, period: int) -> list[str]:
        """Whether each layer is `SLIDING` or `FULL`. By default the last of each `period` is full."""
        count = self.settings.layers
        return [
            layer_type(self.config, index, count) or (SLIDING if (index + 1) % period else FULL)
            for index in range(count)
        ]

    def rotary_table(self, settings: Config, head_size: int, theta: float) -> RotaryTable:
        """The table of a config's rotary settings, in which `theta` is the default."""
        found = rope.read(settings, head_size, self.settings.context, theta, phi=False)
        if found.short_tokens:
            raise settings.unsupported(settings.alias("rope_scaling", "rope_parameters"), "Gemma takes no longrope")
        return self.build.rotary_table(found)

    def norm(self, name: str, width: int | None = None, dtype: str | None = None) -> Norm:
        """An RMS norm, by default as wide as the residual stream and in the model's dtype."""
        build = replace(self.build, dtype=dtype or self.build.dtype)
        return build.rms_norm(name, width or self.settings.width, self.settings.eps, self._norm_offset)

    def attention(
        self, index: int, heads: Heads, table: RotaryTable, window: int | None, scale: float, projected: str = "qkv"
    ) -> SelfAttention:
        """`projected` names those of the three projections that the layer has."""
        width, bias = self.settings.width, self.config.flag("attention_bias", False)
        rows = dict(zip(projected, heads.widths, strict=False))
        return SelfAttention(
            heads,
            self.build.linear(projection_names(index, "self_attn", rows), width, bias=bias),
            self.build.linear(projection_names(index, "self_attn", {"o": width}), heads.widths[0], bias=bias),
            replace(self.settings.scores(window, self.settings.context), scale=scale),
            table,
        )

    def block(self, index: int, attention: SelfAttention, inner: int | None = None) -> Block:
        """`inner` is the width of the MLP, if not the config's."""
        width, inner, layer = self.settings.width, inner or self.settings.intermediate_size, f"layers.{index}"
        rows = projection_names(index, "mlp", {"gate": inner, "up": inner})
        up = self.build.linear(rows, width, bias=False, activation=self.settings.activation, gated=True)
        return Block(
            self.norm(f"{layer}.input_layernorm"),
            attention,
            self.norm(f"{layer}.post_attention_layernorm", dtype="float32"),
            self.norm(f"{layer}.pre_feedforward_layernorm"),
            Mlp(up, self.build.linear(projection_names(index, "mlp", {"down": width}), inner, bias=False)),
            self.norm(f"{layer}.post_feedforward_layernorm", dtype="float32"),
        )

    def network(self, blocks: Sequence[layers.Block], logit_cap: float | None) -> DecoderNetwork:
        """The blocks, between the scaled token embedding and the final norm."""
        norm = self.norm("norm", dtype="float32")
        network = assemble(self.build, self._vocabulary, blocks, norm, self.settings.context)
        embedding = replace(network.embedding, scale=self.settings.width**0.5)
        return replace(network, embedding=embedding, logit_cap=logit_cap)


def read_cap(config: Config, key: str, default: float | None = None) -> float | None:
    """A soft cap, which a null turns off."""
    return config.positive(key) if key in config else None if key in config.values else default


def rotary_settings(config: Config, kind: str) -> Config:
    """Those of one kind of layer, in a family that has a set for each."""
    sets = config.section("rope_parameters")
    if not sets.values.keys() <= {FULL, SLIDING}:
        raise config.invalid("rope_parameters", f"an object with the settings of {FULL} and of {SLIDING}")
    return sets.section(kind)
