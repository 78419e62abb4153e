"""Gemma 4: Gemma 3's block, with wider heads where it sees everything, a norm on values, and a factor at its end.

The small sizes give each layer an embedding of its own, and their last layers read earlier layers' keys and values. The
large ones take values from the keys' projection, and may have experts beside the MLP.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core.operands import MAX_HEAD_SIZE, Heads, Norm, RotaryTable
from warpnet.core.ops.arrange import Concat
from warpnet.core.ops.post_norm import PostNorm
from warpnet.core.paging import KVState
from warpnet.core.recurrence import RecurrentState
from warpnet.core.tensor import Tensor
from warpnet.models import gemma_style
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.gemma_style import GemmaParts, read_cap, rotary_settings
from warpnet.models.layers import Embedding, Forward, Projection, SelfAttention, normalize, rope
from warpnet.models.layers.experts import Mixture
from warpnet.models.mixtures import MixtureSizes, read_counts, read_experts, read_router
from warpnet.models.multimodal import text_model
from warpnet.models.settings import FULL, SLIDING

_DEFAULTS = gemma_style.DEFAULTS._replace(vocab_size=262144, max_position_embeddings=131072, layers=30)
_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262144}  # the defaults that differ
_ROTARY = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_TOWERS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")


@dataclass(frozen=True)
class Experts:
    """Experts beside the MLP. The two results each have a norm before they are added."""

    post_mlp_norm: Norm
    pre_norm: Norm
    mixture: Mixture
    post_norm: Norm

    def __call__(self, x: Tensor, from_mlp: Tensor, forward: Forward) -> Tensor:
        mixed = self.mixture(x, forward, pre_norm=self.pre_norm)
        return PostNorm(mixed, self.post_norm, normalize(from_mlp, self.post_mlp_norm)).run()


@dataclass(frozen=True)
class OwnInput:
    """A third branch, in which the residual stream gates the layer's own embedding of the token."""

    gate: Projection
    back: Projection
    post_norm: Norm

    def __call__(self, x: Tensor, own: Tensor, scale: float) -> Tensor:
        gated = self.gate(x.to(dtype=own.dtype)) * own
        return PostNorm(self.back(gated, dtype="float32"), self.post_norm, x, scale).run()


@dataclass(frozen=True)
class Block:
    """`source` is the index of the block whose keys and values it reads, if they are not its own."""

    base: gemma_style.Block
    source: int | None
    experts: Experts | None
    own_input: OwnInput | None
    scale: float

    @property
    def attention(self) -> SelfAttention:
        """The layer that mixes tokens."""
        return self.base.attention

    def __call__(
        self,
        x: Tensor,
        forward: Forward,
        own: Tensor | None = None,
        earlier: list[tuple[KVState, Tensor]] | None = None,
    ) -> Tensor:
        """`own` is the layer's embedding of the tokens. Each block adds its state and projection to `earlier`."""
        base, attention, earlier = self.base, self.attention, [] if earlier is None else earlier
        qkv, queries = attention.qkv(x, pre_norm=base.attention_norm), attention.heads.widths[0]
        if self.source is not None:  # it writes the same keys and values to the same cache again
            state, projected = earlier[self.source]
            qkv = Concat((qkv, projected[:, queries:]), 1).run()
            forward = replace(forward, caches={attention.state: forward.caches[state]} if forward.caches else {})
        elif qkv.shape[1] < sum(attention.heads.widths):
            qkv = Concat((qkv, qkv[:, queries:]), 1).run()
        earlier.append((attention.state, qkv))
        x = base.attend(x, qkv, forward)

        result = base.feed_forward(x)
        if self.experts:
            result = self.experts(x, result, forward)
        if not self.own_input or own is None:
            return PostNorm(result, base.post_mlp_norm, x, self.scale).run()
        x = PostNorm(result, base.post_mlp_norm, x).run()
        return self.own_input(x, forward.keep(own) if forward.keep else own, self.scale)


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each layer's embedding of a token: a row of a table, and a projection of the usual embedding."""

    table: Embedding
    projection: Projection
    norm: Norm

    def __call__(self, ids: Tensor, embedded: Tensor, layers: int) -> Sequence[Tensor]:
        dtype, shape = self.projection.weight.dtype, (ids.size, layers, -1)
        projected = self.projection(embedded.to(dtype=dtype), dtype="float32").reshape(shape)
        total = PostNorm(projected, self.norm, self.table(ids, None).reshape(shape), 0.5**0.5).run()
        by_layer = total.to(dtype=dtype).permute(1, 0, 2)
        return [by_layer.rows(index, index + 1).reshape(ids.size, -1) for index in range(layers)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Gemma4Network(DecoderNetwork):
    """A decoder whose blocks are given more than the residual stream."""

    blocks: tuple[Block, ...]
    layer_embeddings: LayerEmbeddings | None

    @property
    def states(self) -> list[KVState | RecurrentState]:
        return [block.attention.state for block in self.blocks if block.source is None]

    def stream(self, ids: Tensor, forward: Forward, types: Tensor | None = None) -> Tensor:
        x, whole = self.embedding(ids, None), replace(forward, keep=None)
        inputs = self.layer_embeddings(ids, x, len(self.blocks)) if self.layer_embeddings else [None] * len(self.blocks)
        earlier: list[tuple[KVState, Tensor]] = []
        for block, own in zip(self.blocks, inputs, strict=True):
            x = block(x, forward if block is self.blocks[-1] else whole, own, earlier)
        return x


def gemma4_text(build: Builder) -> DecoderNetwork:
    """The text model."""
    config = build.config
    config.choice("use_bidirectional_attention", ("vision",), "vision")  # which changes nothing for text
    parts = GemmaParts(build, _DEFAULTS, norm_offset=0)
    settings, kinds = parts.settings, [*parts.kinds(6)[:-1], FULL]
    shared = config.integer("num_kv_shared_layers", 0, minimum=0, maximum=settings.layers - 1)
    if set(kinds[: settings.layers - shared]) != set(kinds):
        raise config.invalid("num_kv_shared_layers", "so few that a layer of each type comes before them")
    own_width, window = (
        config.integer("hidden_size_per_layer_input", 256, minimum=0),
        config.integer("sliding_window", 512),
    )
    tables: dict[tuple[str, int], RotaryTable] = {}
    sources: dict[str, tuple[int, SelfAttention]] = {}  # the last layer of each kind that has keys of its own

    def block(index: int, kind: str) -> Block:
        layer, heads = f"layers.{index}", _heads(config, index, kind, settings.heads)
        if (kind, heads.size) not in tables:
            tables[kind, heads.size] = _rotary_table(parts, kind, heads.size)
        source_index, source = sources[kind] if index >= settings.layers - shared else (None, None)
        if source and source.heads != heads:
            raise config.invalid("per_layer_config", "such that layers which share keys have the same heads")
        projected = "q" if source else "qk" if kind == FULL and config.flag("attention_k_eq_v", False) else "qkv"
        attention = replace(
            parts.attention(index, heads, tables[kind, heads.size], window if kind == SLIDING else None, 1, projected),
            query_norm=parts.norm(f"{layer}.self_attn.q_norm", heads.size),
            key_norm=source.key_norm if source else parts.norm(f"{layer}.self_attn.k_norm", heads.size),
            value_eps=settings.eps,
        )
        if source:
            build.weights.ignore(*(f"{layer}.self_attn.{name}." for name in ("k_proj", "v_proj", "k_norm")))
        else:
            sources[kind] = index, attention
        inner = settings.intermediate_size * (2 if source and config.flag("use_double_wide_mlp", False) else 1)
        return Block(
            parts.block(index, attention, inner),
            source_index,
            _experts(parts, layer) if config.flag("enable_moe_block", False) else None,
            _own_input(parts, layer, own_width) if own_width else None,
            float(build.float32.tensor(f"{layer}.layer_scalar", 1).numpy()[0]),
        )

    layer_embeddings = _layer_embeddings(parts, own_width) if own_width else None
    network = parts.network([block(*layer) for layer in enumerate(kinds)], read_cap(config, "final_logit_softcapping"))
    usual = {field.name: getattr(network, field.name) for field in fields(network)}
    return Gemma4Network(**usual, layer_embeddings=layer_embeddings)


def gemma4(build: Builder) -> DecoderNetwork:
    """The multimodal checkpoint, whose towers are left unread."""
    return gemma4_text(text_model(build, "gemma4_text", _TOWERS, tied=True))


def gemma4_unified_text(build: Builder) -> DecoderNetwork:
    """The text model of the size without towers, which has neither experts nor embeddings for its layers."""
    values = _UNIFIED | build.config.values | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4_text(replace(build, config=build.config.overridden(values)))


def gemma4_unified(build: Builder) -> DecoderNetwork:
    """Its multimodal checkpoint."""
    return gemma4_unified_text(text_model(build, "gemma4_unified_text", _TOWERS, tied=True))


def _heads(config: Config, index: int, kind: str, usual: Heads) -> Heads:
    """A config lists the layers whose heads are not the usual ones, or states those of the layers without a window."""
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config")
        if not all(key.isdecimal() for key in listed.values):
            raise config.invalid("per_layer_config", "an object whose keys are layers' indices")
        own = listed.section(next((key for key in listed.values if int(key) == index), ""))
        if other := next((key for key in own.values if key not in ("head_dim", "num_key_value_heads")), None):
            raise own.unsupported(other, "only head_dim and num_key_value_heads may differ between layers")
        size_key, count_key, size = "head_dim", "num_key_value_heads", usual.size
    elif kind == FULL:
        own, size_key, size = config, "global_head_dim", 512
        count_key = "num_global_key_value_heads" if config.flag("attention_k_eq_v", False) else ""
    else:
        return usual
    size, kv_count = own.integer(size_key, size, maximum=MAX_HEAD_SIZE), own.integer(count_key, usual.kv_count)
    if size % 2:
        raise own.invalid(size_key, "even, which rotation needs")
    if usual.count % kv_count:
        raise own.invalid(count_key, f"a divisor of num_attention_heads, {usual.count}")
    return Heads(usual.count, kv_count, size)


def _rotary_table(parts: GemmaParts, kind: str, size: int) -> RotaryTable:
    """Proportional RoPE pairs a head's elements as usual, but its slower pairs stand still."""
    config = parts.config
    own = rotary_settings(config, kind) if "rope_parameters" in config else Config(_ROTARY[kind], config.source)
    theta = own.positive("rope_theta")
    if own.text("rope_type", "default") != "proportional":
        return parts.rotary_table(Config({"rope_parameters": own.values}, config.source), size, theta)
    if (fraction := own.positive("partial_rotary_factor", 1)) > 1:
        raise own.invalid("partial_rotary_factor", "at most 1")
    speeds = rope.frequencies(theta, size) / np.float32(own.positive("factor", 1))
    speeds[int(fraction * size // 2) :] = 0
    return parts.build.rotary_table(rope.Rope(speeds, parts.settings.context))


def _experts(parts: GemmaParts, layer: str) -> Experts:
    build, config, settings = parts.build, parts.config, parts.settings
    counts = read_counts(config, config.integer("num_experts"), config.integer("top_k_experts"), "top_k_experts")
    sizes = MixtureSizes(*counts, settings.width, config.integer("moe_intermediate_size"))
    gain = build.float32.tensor(f"{layer}.router.scale", sizes.width).numpy() * sizes.width**-0.5
    router = replace(
        read_router(build, f"{layer}.router.proj", sizes),
        norm=Norm("rms", settings.eps, build.upload(f"{layer}.router.scale", gain)),
        scales=build.float32.tensor(f"{layer}.router.per_expert_scale", sizes.count),
    )
    return Experts(
        parts.norm(f"{layer}.post_feedforward_layernorm_1", dtype="float32"),
        parts.norm(f"{layer}.pre_feedforward_layernorm_2"),
        Mixture(router, *read_experts(build, f"{layer}.experts", sizes), settings.activation),
        parts.norm(f"{layer}.post_feedforward_layernorm_2", dtype="float32"),
    )


def _own_input(parts: GemmaParts, layer: str, own_width: int) -> OwnInput:
    linear, width, activation = parts.build.linear, parts.settings.width, parts.settings.activation
    gate = linear({f"{layer}.per_layer_input_gate": own_width}, width, bias=False, activation=activation)
    back = linear({f"{layer}.per_layer_projection": width}, own_width, bias=False)
    return OwnInput(gate, back, parts.norm(f"{layer}.post_per_layer_input_norm", dtype="float32"))


def _layer_embeddings(parts: GemmaParts, own_width: int) -> LayerEmbeddings:
    build, settings, columns = parts.build, parts.settings, parts.settings.layers * own_width
    rows = parts.config.integer("vocab_size_per_layer_input", 262144, minimum=settings.vocab_size)
    table = build.matrix({"embed_tokens_per_layer.weight": (rows, columns)}, table=True)
    norm = parts.norm("per_layer_projection_norm", own_width, "float32")
    return LayerEmbeddings(
        Embedding(table, dtype="float32", scale=own_width**0.5),
        build.linear({"per_layer_model_projection": columns}, settings.width, bias=False),
        replace(norm, eps=norm.eps * settings.width),  # in place of dividing its input by the root of that
    )
