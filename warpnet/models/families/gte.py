"""GTE: BERT's blocks with rotary positions and a gated MLP."""

from dataclasses import replace

import numpy as np

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder
from warpnet.models.families.bert import Block
from warpnet.models.layers import Embedding, Mlp, Projection, SelfAttention
from warpnet.models.networks import TextNetwork
from warpnet.models.settings import EncoderSettings, read_encoder_rope, require_values
from warpnet.models.token_heads import MaskedLayers, bert_style_heads

_MASKED = MaskedLayers("lm_head.dense", "lm_head.norm", "lm_head.decoder", activation="gelu")
# Settings of the authors' own code, which a config may keep.
_AUTHORS_SETTINGS = {"layer_norm_type": "layer_norm", "logn_attention_scale": False, "pack_qkv": True}
_AUTHORS_DEFAULTS = {"vocab_size": 30528, "max_position_embeddings": 2048}


def authors_gte(build: Builder) -> TextNetwork:
    """The checkpoints as their authors published them, for their own code, with the `model_type` "new".

    Its "ntk" scaling multiplies theta by the factor, and divides each frequency by `factor ** (2 / head size)`.
    """
    config, scaling = build.config, build.config.section("rope_scaling")
    if scaling.values:
        scaling.choice("type", ("ntk",))
    if "mixed_b" in scaling:
        raise scaling.unsupported("mixed_b", "it runs only the fixed form of NTK scaling")
    factor, size = scaling.number("factor", 1, minimum=1), EncoderSettings.read(config).heads.size
    theta = factor * config.positive("rope_theta", 10_000.0)
    rope = {"rope_type": "linear", "rope_theta": theta, "factor": factor ** (2 / size)}
    return gte(replace(build, config=Config(_AUTHORS_DEFAULTS | config.values | {"rope_scaling": rope}, config.source)))


def gte(build: Builder) -> TextNetwork:
    """GTE's embedders and rerankers, under the names in which transformers saves them."""
    config, settings = build.config, EncoderSettings.read(build.config)
    width, inner = settings.width, settings.intermediate_size
    require_values(config, _AUTHORS_SETTINGS)
    rope = read_encoder_rope(config, settings.heads, 8192, 160_000.0)
    table = build.rotary_table(rope)

    def gated(name: str) -> Projection:
        up, gate = np.split(build.weights.take(name, (2 * inner, width)), 2)
        weight = build.source.reworked(build.upload(name, np.concatenate([gate, up])))
        return Projection(weight, None, settings.activation, gated=True)

    def block(name: str) -> Block:
        qkv = build.linear({f"{name}.attention.qkv_proj": 3 * width}, width, bias=True)
        out = build.linear({f"{name}.attention.o_proj": width}, width, bias=True)
        down = build.linear({f"{name}.mlp.down_proj": width}, inner, bias=True)
        return Block(
            SelfAttention(settings.heads, qkv, out, rope=table),
            build.layer_norm(f"{name}.attn_ln", width, settings.eps),
            Mlp(gated(f"{name}.mlp.up_gate_proj.weight"), down),
            build.layer_norm(f"{name}.mlp_ln", width, settings.eps),
        )

    blocks = tuple(block(f"encoder.layer.{index}") for index in range(config.integer("num_hidden_layers", 12)))
    types = config.integer("type_vocab_size", 1, minimum=0)
    embedding = Embedding(
        build.tensor("embeddings.word_embeddings.weight", config.integer("vocab_size", 250048), width),
        types=build.tensor("embeddings.token_type_embeddings.weight", types, width) if types else None,
        norm=build.layer_norm("embeddings.LayerNorm", width, settings.eps),
    )
    head = None
    if build.classifies():
        head = build.head("classifier", width, build.dense("pooler.dense", width, width, "tanh"))
    heads = bert_style_heads(build, settings, _MASKED, embedding.tokens)
    return TextNetwork(embedding=embedding, blocks=blocks, head=head, token_heads=heads, max_tokens=rope.max_tokens)
