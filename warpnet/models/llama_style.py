"""Reads the parts that Llama and the families after it store under the same names."""

from collections.abc import Mapping, Sequence

from warpnet.core.operands import Norm
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork, assemble, read_vocabulary
from warpnet.models.layers import Block, Mlp, SelfAttention, rope
from warpnet.models.settings import DecoderSettings


class LlamaParts:
    """RMS norms, grouped heads with rotary positions, and gated MLPs. `phi` selects Phi's RoPE settings.

    `rotated` is `rope.read`'s, and every norm's weight gains `norm_offset`.
    """

    def __init__(
        self,
        build: Builder,
        settings: DecoderSettings,
        *,
        phi: bool = False,
        rotated: float | None = None,
        norm_offset: float = 0,
    ) -> None:
        self._build, self._settings, self._norm_offset = build, settings, norm_offset
        size, theta = settings.heads.size, settings.defaults.rope_theta
        self._rope = rope.read(build.config, size, settings.context, theta, phi=phi, rotated=rotated)
        self._vocabulary = read_vocabulary(
            build,
            "embed_tokens.weight",
            settings.vocab_size,
            settings.width,
            tied=settings.defaults.tie_word_embeddings,
        )
        self.table = build.rotary_table(self._rope)

    def norm(self, index: int, name: str, width: int | None = None) -> Norm:
        """An RMS norm of block `index`, by default as wide as the residual stream."""
        settings = self._settings
        return self._build.rms_norm(f"layers.{index}.{name}", width or settings.width, settings.eps, self._norm_offset)

    def attention(
        self,
        index: int,
        window: int | None = None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        joined: bool = False,
    ) -> SelfAttention:
        """`window` is the `sliding_window` setting. With `joined`, Q, K and V are stored as one matrix."""
        heads, width = self._settings.heads, self._settings.width
        rows = {"qkv": sum(heads.widths)} if joined else dict(zip("qkv", heads.widths, strict=True))
        return SelfAttention(
            heads,
            self._build.linear(projection_names(index, "self_attn", rows), width, bias=qkv_bias),
            self._build.linear(projection_names(index, "self_attn", {"o": width}), heads.widths[0], bias=out_bias),
            self._settings.scores(window, self._rope.max_tokens),
            self.table,
        )

    def mlp(self, index: int, *, bias: bool = False, joined: bool = False, module: str = "mlp") -> Mlp:
        """A gated MLP."""
        width, inner, activation = self._settings.width, self._settings.intermediate_size, self._settings.activation
        rows = {"gate_up": 2 * inner} if joined else {"gate": inner, "up": inner}
        up = self._build.linear(
            projection_names(index, module, rows), width, bias=bias, activation=activation, gated=True
        )
        return Mlp(up, self._build.linear(projection_names(index, module, {"down": width}), inner, bias=bias))

    def network(self, blocks: Sequence[Block], *, logit_scale: float = 1.0) -> DecoderNetwork:
        """The blocks, between the token embedding and the final norm."""
        norm = self._build.float32.rms_norm("norm", self._settings.width, self._settings.eps, self._norm_offset)
        max_tokens, short_tokens = self._rope.max_tokens, self._rope.short_tokens or None
        return assemble(
            self._build, self._vocabulary, blocks, norm, max_tokens, short_tokens=short_tokens, logit_scale=logit_scale
        )


def projection_names(index: int, module: str, rows: Mapping[str, int]) -> dict[str, int]:
    """The layers of a block's `module`, such as `q_proj` for `q`, with their rows."""
    return {f"layers.{index}.{module}.{part}_proj": count for part, count in rows.items()}
