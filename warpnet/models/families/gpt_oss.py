"""gpt-oss: experts with biases and a clamped gate, a sink for each head, and a short window in every other layer."""

from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.core.ops.experts import Clamp
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers.experts import Mixture
from warpnet.models.llama_style import LlamaParts
from warpnet.models.mixtures import PARTS, MixtureBlock, MixtureSizes, read_counts, read_experts, read_router
from warpnet.models.settings import DecoderSettings, Defaults, nullable
from warpnet.models.sources import Wanted

_DEFAULTS = Defaults(201088, 2880, 2880, 131072, 8, 64, rms_norm_eps=1e-5, rope_theta=150_000.0, heads=64, layers=36)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(build: Builder) -> DecoderNetwork:
    """gpt-oss-20b and gpt-oss-120b."""
    config = build.config
    if "rope_scaling" not in config and "rope_parameters" not in config:
        build = replace(build, config=Config(config.values | {"rope_parameters": _YARN}, config.source))
    settings, window = DecoderSettings(config, _DEFAULTS), nullable(config, "sliding_window", 128)
    sizes = MixtureSizes(*read_counts(config, 128, 4), settings.width, settings.intermediate_size)
    clamp = Clamp(config.positive("swiglu_limit", 7.0), config.positive("swiglu_alpha", 1.702))
    bias, parts = config.flag("attention_bias", True), LlamaParts(build, settings)

    def block(index: int) -> MixtureBlock:
        sliding = settings.is_sliding(index, window)
        own_window = window if sliding or (sliding is None and index % 2 == 0) else None
        attention = parts.attention(index, own_window, qkv_bias=bias, out_bias=bias)
        sinks = build.float32.tensor(f"layers.{index}.self_attn.sinks", settings.heads.count)
        return MixtureBlock(
            parts.norm(index, "input_layernorm"),
            replace(attention, scores=replace(attention.scores, sinks=sinks)),
            parts.norm(index, "post_attention_layernorm"),
            _mixture(build, f"layers.{index}.mlp", sizes, clamp),
        )

    return parts.network([block(index) for index in range(settings.layers)])


def _mixture(build: Builder, name: str, sizes: MixtureSizes, clamp: Clamp) -> Mixture:
    (count, _, width, inner), experts = sizes, f"{name}.experts"
    biases = []
    for stack, parts, rows, columns in (
        ("gate_up_proj", PARTS[:2], inner, width),
        ("down_proj", PARTS[2:], width, inner),
    ):
        layers = [f"{experts}.{expert}.{part}" for expert in range(count) for part in parts]
        # A stack has each expert as (in, out), and the outputs of its gate and its up projection alternate.
        for suffix, kind, shape in ("", "weight", (count, columns)), ("_bias", "bias", (count,)):
            if (stored := f"{experts}.{stack}{suffix}") in build.weights:
                whole = build.weights.claim(stored, (*shape, len(parts) * rows))
                pieces = (expert.T[first :: len(parts)] for expert in whole for first in range(len(parts)))
                build.weights.divide(stored, dict(zip((f"{layer}.{kind}" for layer in layers), pieces, strict=True)))
        biases.append(build.source.tensor(Wanted({f"{layer}.bias": (rows,) for layer in layers}, build.dtype)))
    up, down = read_experts(build, experts, sizes)
    return Mixture(read_router(build, f"{name}.router", sizes, bias=True), up, down, clamp, biases[0], biases[1])
