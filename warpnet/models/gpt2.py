"""GPT-2: learned positions, layer norms, and matrices stored as (in, out)."""

from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder, read_activation, read_heads
from warpnet.models.decoder import DecoderBlock, DecoderNetwork
from warpnet.models.decoder_ends import read_ends
from warpnet.models.layers import Projection


def gpt2(build: Builder) -> DecoderNetwork:
    """GPT-2 and DistilGPT2."""
    config = build.config
    heads = read_heads(config, _key(config, "hidden_size", "n_embd"), _key(config, "num_attention_heads", "n_head"))
    width = heads.count * heads.size
    inner, eps = config.integer("n_inner", 4 * width), config.number("layer_norm_epsilon", 1e-5)
    activation = read_activation(config, "activation_function", "gelu_new")
    scale = heads.size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    max_tokens = config.integer(_key(config, "max_position_embeddings", "n_positions"), 1024)
    layers = config.integer(_key(config, "num_hidden_layers", "n_layer"), 12)

    def linear(name: str, rows: int, columns: int) -> Projection:
        weight = build.matrix({f"{name}.weight": (columns, rows)}, transposed=True)
        return Projection(weight, build.tensor(f"{name}.bias", rows))

    def block(index: int) -> DecoderBlock:
        return DecoderBlock(
            build.norm(f"h.{index}.ln_1", width, eps),
            linear(f"h.{index}.attn.c_attn", 3 * width, width),
            linear(f"h.{index}.attn.c_proj", width, width),
            build.norm(f"h.{index}.ln_2", width, eps),
            replace(linear(f"h.{index}.mlp.c_fc", inner, width), activation=activation),
            linear(f"h.{index}.mlp.c_proj", width, inner),
            scale=scale / (index + 1) if by_layer else scale,
        )

    build.weights.ignore(suffixes=(".attn.bias", ".attn.masked_bias"))  # the causal mask, which old saves hold
    return DecoderNetwork(
        **read_ends(build, "wte.weight", config.integer("vocab_size", 50257), width, tied=True)._asdict(),
        heads=heads,
        blocks=tuple(map(block, range(layers))),
        final_norm=build.norm("ln_f", width, eps),
        hidden_norm=build.float32.norm("ln_f", width, eps),
        max_tokens=max_tokens,
        position_table=build.tensor("wpe.weight", max_tokens, width),
    )


def _key(config: Config, common: str, own: str) -> str:
    """transformers lets the name that other families use override GPT-2's own."""
    return common if common in config else own
