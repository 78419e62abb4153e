"""Llama and its relatives: rotary positions, RMS norms, grouped heads and a gated MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from warpnet.checkpoint import Config
from warpnet.core.operands import MAX_HEAD_SIZE, Heads, Norm
from warpnet.models import rope
from warpnet.models.builder import Builder, read_activation
from warpnet.models.decoder import DecoderBlock, DecoderNetwork
from warpnet.models.decoder_ends import read_ends
from warpnet.models.layers import Projection


@dataclass(frozen=True)
class _Variant:
    """How a `model_type` departs from Llama. The numbers are transformers' defaults for the settings."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    max_position_embeddings: int = 2048
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    sliding_window: int | None = None
    rms_norm_eps: float = 1e-6
    biases: tuple[bool | str, bool | str, bool | str] = (False, False, False)
    """Whether q, k and v, the attention's output and the MLP have them, or the setting that says."""
    windowed: str | None = None
    """Which layers a sliding window applies to: "all", or those "chosen" by further settings."""
    head_norms: bool = False
    phi: bool = False
    """Projections are stored joined, and rotary settings are read in Phi-3's way."""


_QWEN = _Variant(151936, 4096, 22016, 32768, num_key_value_heads=32, sliding_window=4096, windowed="chosen")
VARIANTS = {
    "llama": _Variant(biases=("attention_bias", "attention_bias", "mlp_bias")),
    "mistral": _Variant(32000, 4096, 14336, 131072, num_key_value_heads=8, sliding_window=4096, windowed="all"),
    "phi3": _Variant(32064, 3072, 8192, 4096, rms_norm_eps=1e-5, windowed="all", phi=True),
    "qwen2": replace(_QWEN, biases=(True, False, False)),
    "qwen3": replace(_QWEN, head_dim=128, biases=("attention_bias", "attention_bias", False), head_norms=True),
}
_ROPE_TYPES = {kind: kind for kind in ("default", "linear", "llama3", "longrope", "yarn")}
_PHI_ROPE_TYPES = {"default": "default", **dict.fromkeys(("longrope", "su", "yarn"), "longrope")}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def llama(build: Builder) -> DecoderNetwork:
    """Any of `VARIANTS`."""
    config = build.config
    variant = VARIANTS[config.text("model_type")]
    width = config.integer("hidden_size", variant.hidden_size)
    inner = config.integer("intermediate_size", variant.intermediate_size)
    heads, layers = _heads(config, variant, width), config.integer("num_hidden_layers", 32)
    activation, eps = read_activation(config, "hidden_act", "silu"), config.number("rms_norm_eps", variant.rms_norm_eps)
    qkv_bias, out_bias, mlp_bias = (config.flag(it, False) if isinstance(it, str) else it for it in variant.biases)
    context = config.integer("max_position_embeddings", variant.max_position_embeddings, maximum=rope.MAX_POSITIONS)
    rotary = rope.read(config, heads.size, context, _PHI_ROPE_TYPES if variant.phi else _ROPE_TYPES, phi=variant.phi)
    qkv_rows = {"qkv": sum(heads.widths)} if variant.phi else dict(zip("qkv", heads.widths, strict=True))
    up_rows = {"gate_up": 2 * inner} if variant.phi else {"gate": inner, "up": inner}

    def norm(name: str, size: int = width, builder: Builder = build) -> Norm:
        return Norm("rms", eps, builder.tensor(f"{name}.weight", size))

    def linear(prefix: str, parts: Mapping[str, int], columns: int, bias: bool) -> Projection:
        weight = build.matrix({f"{prefix}.{part}_proj.weight": (rows, columns) for part, rows in parts.items()})
        biases = {f"{prefix}.{part}_proj.bias": (rows,) for part, rows in parts.items()}
        return Projection(weight, build.joined(biases) if bias else None)

    def block(index: int) -> DecoderBlock:
        attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        return DecoderBlock(
            norm(f"layers.{index}.input_layernorm"),
            linear(attention, qkv_rows, width, qkv_bias),
            linear(attention, {"o": width}, heads.widths[0], out_bias),
            norm(f"layers.{index}.post_attention_layernorm"),
            replace(linear(mlp, up_rows, width, mlp_bias), activation=activation, gated=True),
            linear(mlp, {"down": width}, inner, mlp_bias),
            window=_window(config, variant, index, layers, rotary.max_tokens),
            query_norm=norm(f"{attention}.q_norm", heads.size) if variant.head_norms else None,
            key_norm=norm(f"{attention}.k_norm", heads.size) if variant.head_norms else None,
        )

    vocab_size = config.integer("vocab_size", variant.vocab_size)
    return DecoderNetwork(
        **read_ends(build, "embed_tokens.weight", vocab_size, width, tied=False)._asdict(),
        heads=heads,
        blocks=tuple(map(block, range(layers))),
        final_norm=norm("norm"),
        hidden_norm=norm("norm", builder=build.float32),
        max_tokens=rotary.max_tokens,
        rotary_table=build.backend.upload(rotary.table, lasting=True),
        short_tokens=rotary.short_tokens,
    )


def _nullable(config: Config, key: str, default: int | None) -> int | None:
    """A setting whose null means none, unlike its absence."""
    if key in config:
        return config.integer(key)
    return None if key in config.values else default


def _heads(config: Config, variant: _Variant, width: int) -> Heads:
    count = config.integer("num_attention_heads", 32)
    kv_count = _nullable(config, "num_key_value_heads", variant.num_key_value_heads) or count
    if count % kv_count:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {count}")
    size = config.integer("head_dim") if "head_dim" in config else variant.head_dim or width // count
    key = "head_dim" if "head_dim" in config else "num_attention_heads"
    if size > MAX_HEAD_SIZE:
        raise config.unsupported(key, f"heads would be {size} wide, and the limit is {MAX_HEAD_SIZE}")
    if size % 2 or not size:
        raise config.invalid(key, "such that heads have an even width, which rotation needs")
    return Heads(count, kv_count, size)


def _window(config: Config, variant: _Variant, index: int, layers: int, max_tokens: int) -> int | None:
    """The `window` of one block's attention."""
    if variant.windowed is None:
        return None
    in_use = variant.windowed == "all" or config.flag("use_sliding_window", False)
    window = _nullable(config, "sliding_window", variant.sliding_window) if in_use else None
    if "layer_types" in config:
        kinds = config.texts("layer_types")
        if len(kinds) != layers or kinds[index] not in (_FULL, _SLIDING):
            raise config.invalid("layer_types", f"{_FULL} or {_SLIDING} for each of num_hidden_layers, {layers}")
        if kinds[index] == _SLIDING and window is None:
            raise config.invalid("layer_types", f"free of {_SLIDING} while no sliding window is in use")
        if kinds[index] == _FULL and window and variant.windowed == "all":
            raise config.unsupported("layer_types", "this family's sliding window applies to every layer")
        window = window if kinds[index] == _SLIDING else None
    elif variant.windowed == "chosen" and index < config.integer("max_window_layers", 28, minimum=0):
        window = None
    if window is None or window >= max_tokens:
        return None
    return window if config.flag("is_causal", True) else window + 1  # both ways, the setting is the farthest distance
