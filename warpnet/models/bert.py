"""BERT, and the families that keep its layout: RoBERTa (with XLM-R and CamemBERT), DistilBERT and MPNet."""

from dataclasses import replace

import numpy as np

from warpnet.core.tensor import Tensor
from warpnet.models.builder import BlockConfig, BlockNames, Builder, read_activation, read_heads
from warpnet.models.layers import Encoder, Head
from warpnet.models.networks import TextNetwork

_BERT = BlockNames(
    prefix="encoder.layer.{}.",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_MPNET = _BERT._replace(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = BlockNames(
    prefix="transformer.layer.{}.",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)

# MPNet fixes these whatever its config says.
_MPNET_PADDING, _MPNET_BUCKETS, _MPNET_REACH = 1, 32, 128


def bert(build: Builder) -> TextNetwork:
    """BERT, whose head is its pooler and a classifier."""
    shape = BlockConfig.read(build.config)
    encoder = _encoder(build, _BERT, shape, build.config.integer("num_hidden_layers", 12))
    head = _head(build, shape, "pooler.dense", "tanh", "classifier")
    return _network(build, shape, encoder, head, vocab_size=30522, types=build.config.integer("type_vocab_size", 2))


def roberta(build: Builder) -> TextNetwork:
    """RoBERTa, XLM-R and CamemBERT, which count positions from the padding id."""
    config, shape = build.config, BlockConfig.read(build.config)
    encoder = _encoder(build, _BERT, shape, config.integer("num_hidden_layers", 12))
    head = _head(build, shape, "classifier.dense", "tanh", "classifier.out_proj")
    types, padding = config.integer("type_vocab_size", 2), config.integer("pad_token_id", 1, minimum=0)
    return _network(build, shape, encoder, head, vocab_size=50265, types=types, padding=padding)


def distilbert(build: Builder) -> TextNetwork:
    """DistilBERT, which renames BERT's settings and has no token types."""
    config = build.config
    heads, activation = read_heads(config, "dim", "n_heads"), read_activation(config, "activation")
    shape = BlockConfig(heads, config.integer("hidden_dim", 3072), activation, eps=1e-12)
    encoder = _encoder(build, _DISTILBERT, shape, config.integer("n_layers", 6))
    head = _head(build, shape, "pre_classifier", "relu", "classifier")
    return _network(build, shape, encoder, head, vocab_size=30522)


def mpnet(build: Builder) -> TextNetwork:
    """MPNet, which adds one learned bias by distance to the scores of every block."""
    shape = BlockConfig.read(build.config)
    bias = _relative_bias(build, shape.heads.count)
    blocks = _encoder(build, _MPNET, shape, build.config.integer("num_hidden_layers", 12)).blocks
    encoder = Encoder(tuple(replace(block, relative_bias=bias) for block in blocks))
    head = _head(build, shape, "classifier.dense", "tanh", "classifier.out_proj")
    return _network(build, shape, encoder, head, vocab_size=30527, padding=_MPNET_PADDING)


def _relative_bias(build: Builder, heads: int) -> Tensor:
    """Each head's bias at each distance. Each direction has 8 buckets of one distance, then 8 that grow by √2."""
    name = "encoder.relative_attention_bias.weight"
    rows = build.config.integer("relative_attention_num_buckets", _MPNET_BUCKETS, minimum=_MPNET_BUCKETS)
    ahead = np.arange(-_MPNET_REACH, _MPNET_REACH + 1)
    # Comparing squares keeps the edges at 16, 32 and 64 exact, where a logarithm could round either way.
    far = 8 + np.searchsorted(64 << np.arange(1, 8), ahead * ahead, side="right")
    buckets = np.where(abs(ahead) < 8, abs(ahead), far) + (ahead > 0) * (_MPNET_BUCKETS // 2)
    return build.float32.upload(name, build.weights.take(name, (rows, heads))[buckets].T)


def _encoder(build: Builder, names: BlockNames, shape: BlockConfig, layers: int) -> Encoder:
    return Encoder(tuple(build.block(names, index, shape) for index in range(layers)))


def _head(build: Builder, shape: BlockConfig, dense: str, activation: str, classifier: str) -> Head | None:
    if not build.classifies():
        return None
    return build.head(classifier, shape.width, build.float32.linear(dense, shape.width, shape.width, activation))


def _network(
    build: Builder,
    shape: BlockConfig,
    encoder: Encoder,
    head: Head | None,
    *,
    vocab_size: int,
    types: int = 0,
    padding: int | None = None,
) -> TextNetwork:
    config, width = build.config, shape.width
    first = 0 if padding is None else padding + 1
    rows = config.integer("max_position_embeddings", 512, minimum=first + 1)
    position_name, type_name = "embeddings.position_embeddings.weight", "embeddings.token_type_embeddings.weight"
    positions = build.weights.take(position_name, (rows, width))
    if types == 1:  # every token gains the same row, which needs no lookup of its own
        positions = positions + build.weights.take(type_name, (1, width))
    return TextNetwork(
        word_table=build.tensor("embeddings.word_embeddings.weight", config.integer("vocab_size", vocab_size), width),
        position_table=build.upload(position_name, positions),
        type_table=build.tensor(type_name, types, width) if types > 1 else None,
        embedding_norm=build.norm("embeddings.LayerNorm", width, shape.eps),
        encoder=encoder,
        head=head,
        max_tokens=rows - first,
        padding_position=padding,
    )
