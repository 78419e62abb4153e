"""GPT-2: learned positions, layer norms, and matrices stored as (in, out)."""

from dataclasses import dataclass

from warpnet.core.operands import Norm, Scores
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork, assemble, is_causal, read_vocabulary
from warpnet.models.layers import Forward, Mlp, Projection, SelfAttention
from warpnet.models.settings import read_activation, read_heads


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


def gpt2(build: Builder) -> DecoderNetwork:
    """GPT-2 and DistilGPT2."""
    config = build.config
    heads = read_heads(config, config.alias("hidden_size", "n_embd"), config.alias("num_attention_heads", "n_head"))
    width = heads.count * heads.size
    inner, eps = config.integer("n_inner", 4 * width), config.number("layer_norm_epsilon", 1e-5)
    activation = read_activation(config, "activation_function", "gelu_new")
    scale = heads.size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    max_tokens = config.integer(config.alias("max_position_embeddings", "n_positions"), 1024)
    layers = config.integer(config.alias("num_hidden_layers", "n_layer"), 12)

    def linear(name: str, rows: int, columns: int, activation: str | None = None) -> Projection:
        weight = build.matrix({f"{name}.weight": (columns, rows)}, transposed=True)
        return Projection(weight, build.tensor(f"{name}.bias", rows), activation)

    def block(index: int) -> Block:
        name = f"h.{index}"
        return Block(
            build.layer_norm(f"{name}.ln_1", width, eps),
            SelfAttention(
                heads,
                linear(f"{name}.attn.c_attn", 3 * width, width),
                linear(f"{name}.attn.c_proj", width, width),
                Scores(scale / (index + 1) if by_layer else scale, is_causal(build)),
            ),
            build.layer_norm(f"{name}.ln_2", width, eps),
            Mlp(linear(f"{name}.mlp.c_fc", inner, width, activation), linear(f"{name}.mlp.c_proj", width, inner)),
        )

    build.weights.ignore(suffixes=(".attn.bias", ".attn.masked_bias"))  # the causal mask, which old saves hold
    vocabulary = read_vocabulary(build, "wte.weight", config.integer("vocab_size", 50257), width, tied=True)
    blocks, final_norm = list(map(block, range(layers))), build.float32.layer_norm("ln_f", width, eps)
    positions = build.tensor("wpe.weight", max_tokens, width)
    return assemble(build, vocabulary, blocks, final_norm, max_tokens, positions=positions)
