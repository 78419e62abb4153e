"""Qwen3.5: three layers of gated DeltaNet to one of gated attention, and a plain MLP or experts after each.

Norms multiply by one plus their weight, except DeltaNet's own. A quarter of each attention head rotates.
"""

from collections.abc import Callable
from dataclasses import dataclass

from warpnet.checkpoint import Config
from warpnet.core.operands import Norm
from warpnet.core.recurrence import MAX_DELTA_SIZE, MAX_TAPS, DeltaHeads
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers import Forward, Mlp, Projection
from warpnet.models.layers.delta import DeltaNet, GatedAttention
from warpnet.models.layers.experts import Mixture
from warpnet.models.llama_style import LlamaParts
from warpnet.models.mixtures import MixtureSizes, read_counts, read_experts, read_router
from warpnet.models.multimodal import text_model
from warpnet.models.settings import FULL, DecoderSettings, Defaults, require_values
from warpnet.models.sources import Wanted

_DENSE = Defaults(248320, 4096, 12288, 32768, num_key_value_heads=4, head_dim=256, heads=16)
_MOE = _DENSE._replace(hidden_size=2048, num_key_value_heads=2, layers=40)
_LINEAR = "linear_attention"


@dataclass(frozen=True)
class Block:
    """Each sublayer reads the residual stream through a norm, and adds to it."""

    attention_norm: Norm
    attention: DeltaNet | GatedAttention
    mlp_norm: Norm
    mlp: Mlp | Mixture

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(x, forward, pre_norm=self.attention_norm, residual=x)
        if isinstance(self.mlp, Mixture):
            return self.mlp(x, forward, pre_norm=self.mlp_norm, residual=x)
        return self.mlp(x, pre_norm=self.mlp_norm, residual=x)


def dense(build: Builder) -> DecoderNetwork:
    """The models with plain MLPs."""
    build = _text_model(build)
    return _network(build, DecoderSettings(build.config, _DENSE), LlamaParts.mlp)


def moe(build: Builder) -> DecoderNetwork:
    """The mixtures of experts. Every token also takes a shared expert, which has a gate of its own."""
    build = _text_model(build)
    config, settings = build.config, DecoderSettings(build.config, _MOE)
    sizes = MixtureSizes(*read_counts(config, 256, 8), settings.width, config.integer("moe_intermediate_size", 512))
    settings.intermediate_size = config.integer("shared_expert_intermediate_size", 512)

    def mixture(parts: LlamaParts, index: int) -> Mixture:
        name = f"layers.{index}.mlp"
        router = read_router(build, f"{name}.gate", sizes, shared_gate=f"{name}.shared_expert_gate")
        up, down = read_experts(build, f"{name}.experts", sizes)
        return Mixture(router, up, down, settings.activation, shared=parts.mlp(index, module="mlp.shared_expert"))

    return _network(build, settings, mixture)


def _text_model(build: Builder) -> Builder:
    """Text needs neither the vision tower nor `mtp`, the layer that drafts."""
    build.weights.ignore("mtp.", "visual.")
    model_type = build.config.text("model_type")
    return build if model_type.endswith("_text") else text_model(build, f"{model_type}_text", (), tied=False)


def _network(
    build: Builder, settings: DecoderSettings, read_mlp: Callable[[LlamaParts, int], Mlp | Mixture]
) -> DecoderNetwork:
    config, width, heads = build.config, settings.width, settings.heads
    require_values(config, {"is_causal": True, "attn_output_gate": True})
    for key in ("hidden_act", "output_gate_type"):
        config.choice(key, ("silu", "swish"), "silu")
    delta_heads, bias = _read_delta_heads(config), config.flag("attention_bias", False)
    parts = LlamaParts(build, settings, rotated=0.25, norm_offset=1)

    def attention(index: int) -> GatedAttention:
        name, (queries, keys, values) = f"layers.{index}.self_attn", heads.widths
        rows = {f"{name}.q_proj": 2 * queries, f"{name}.k_proj": keys, f"{name}.v_proj": values}
        return GatedAttention(
            heads,
            build.linear(rows, width, bias=bias),
            build.linear({f"{name}.o_proj": width}, queries, bias=bias),
            settings.scores(None, settings.context),
            parts.table,
            parts.norm(index, "self_attn.q_norm", heads.size),
            parts.norm(index, "self_attn.k_norm", heads.size),
        )

    def block(index: int, kind: str) -> Block:
        return Block(
            parts.norm(index, "input_layernorm"),
            attention(index) if kind == FULL else _delta_net(build, settings, delta_heads, index),
            parts.norm(index, "post_attention_layernorm"),
            read_mlp(parts, index),
        )

    return parts.network([block(*each) for each in enumerate(_read_layer_types(config, settings.layers))])


def _delta_net(build: Builder, settings: DecoderSettings, heads: DeltaHeads, index: int) -> DeltaNet:
    name, width, values = f"layers.{index}.linear_attn", settings.width, heads.count * heads.size
    large = {f"{name}.in_proj_qkv": heads.convolved, f"{name}.in_proj_z": values}
    small = {f"{name}.in_proj_b": heads.count, f"{name}.in_proj_a": heads.count}
    if build.source.format is None:
        inputs = [build.linear(large | small, width, bias=False)]
    else:  # an error in a decay compounds from token to token, so these few rows are never quantised
        gates = Wanted({f"{layer}.weight": (rows, width) for layer, rows in small.items()}, build.dtype)
        inputs = [build.linear(large, width, bias=False), Projection(build.source.tensor(gates))]
    filters = Wanted({f"{name}.conv1d.weight": (heads.convolved, 1, heads.taps)}, "float32", transposed=True)
    return DeltaNet(
        heads,
        tuple(inputs),
        build.source.tensor(filters).reshape(heads.taps, heads.convolved),
        build.float32.tensor(f"{name}.A_log", heads.count),
        build.float32.tensor(f"{name}.dt_bias", heads.count),
        build.float32.rms_norm(f"{name}.norm", heads.size, settings.eps),
        build.linear({f"{name}.out_proj": width}, values, bias=False),
    )


def _read_delta_heads(config: Config) -> DeltaHeads:
    count, key_count = config.integer("linear_num_value_heads", 32), config.integer("linear_num_key_heads", 16)
    if count % key_count:
        raise config.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads, {count}")
    limits = dict.fromkeys(("linear_value_head_dim", "linear_key_head_dim"), MAX_DELTA_SIZE)
    limits["linear_conv_kernel_dim"] = MAX_TAPS
    for key, limit in limits.items():
        if config.integer(key, limit) > limit:
            raise config.unsupported(key, f"the limit is {limit}")
    size, key_size, taps = (config.integer(key, limit) for key, limit in limits.items())  # which are the defaults too
    return DeltaHeads(count, key_count, size, key_size, taps, config.flag("_tiled_value_heads", False))


def _read_layer_types(config: Config, layers: int) -> list[str]:
    if "layer_types" not in config:
        interval = config.integer("full_attention_interval", 4)
        return [_LINEAR if (index + 1) % interval else FULL for index in range(layers)]
    kinds = config.texts("layer_types")
    if len(kinds) != layers or not set(kinds) <= {_LINEAR, FULL}:
        raise config.invalid("layer_types", f"{_LINEAR} or {FULL} for each of num_hidden_layers, {layers}")
    return kinds
