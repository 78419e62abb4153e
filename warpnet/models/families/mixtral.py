"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers.experts import Mixture
from warpnet.models.llama_style import LlamaParts
from warpnet.models.mixtures import MixtureBlock, MixtureSizes, read_counts, read_experts, read_router
from warpnet.models.settings import DecoderSettings, Defaults

_DEFAULTS = Defaults(32000, 4096, 14336, 131072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)


def mixtral(build: Builder) -> DecoderNetwork:
    """Mixtral 8x7B and 8x22B."""
    settings = DecoderSettings(build.config, _DEFAULTS)
    sizes = MixtureSizes(*read_counts(build.config, 8, 2), settings.width, settings.intermediate_size)
    window, parts = settings.window_of_all_layers(None), LlamaParts(build, settings)
    module = "mlp" if "layers.0.mlp.gate.weight" in build.weights else "block_sparse_moe"  # newer and older saves

    def block(index: int) -> MixtureBlock:
        name = f"layers.{index}.{module}"
        up, down = read_experts(build, f"{name}.experts", sizes, parts=("w1", "w3", "w2"))
        return MixtureBlock(
            parts.norm(index, "input_layernorm"),
            parts.attention(index, window),
            parts.norm(index, "post_attention_layernorm"),
            Mixture(read_router(build, f"{name}.gate", sizes), up, down, settings.activation),
        )

    return parts.network([block(index) for index in range(settings.layers)])
