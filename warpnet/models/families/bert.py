"""BERT, and the families that keep its layout: RoBERTa (with XLM-R and CamemBERT), DistilBERT and MPNet."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpnet.core.operands import Norm, Scores
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.layers import Embedding, Forward, Head, Mlp, SelfAttention, normalize
from warpnet.models.networks import TextNetwork
from warpnet.models.settings import EncoderSettings, read_activation, read_heads
from warpnet.models.token_heads import MaskedLayers, bert_style_heads


@dataclass(frozen=True)
class Block:
    """Each sublayer adds to its input, and a norm follows the sum."""

    attention: SelfAttention
    attention_norm: Norm
    mlp: Mlp
    mlp_norm: Norm

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = normalize(self.attention(x, forward, residual=x), self.attention_norm)
        return normalize(self.mlp(x, residual=x), self.mlp_norm)


class _Names(NamedTuple):
    """What a checkpoint calls the layers of a block, after `prefix` with the block's number in it."""

    prefix: str
    qkv: tuple[str, str, str]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


_BERT = _Names(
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
_DISTILBERT = _Names(
    prefix="transformer.layer.{}.",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)

_BERT_MASKED = MaskedLayers(
    "cls.predictions.transform.dense",
    "cls.predictions.transform.LayerNorm",
    "cls.predictions.decoder",
    "cls.predictions.bias",
)
_ROBERTA_MASKED = MaskedLayers("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias", "gelu")
_DISTILBERT_MASKED = MaskedLayers("vocab_transform", "vocab_layer_norm", "vocab_projector")

# MPNet fixes these whatever its config says.
_MPNET_PADDING, _MPNET_BUCKETS, _MPNET_REACH = 1, 32, 128


def bert(build: Builder) -> TextNetwork:
    """BERT, whose head is its pooler and a classifier."""
    settings = EncoderSettings.read(build.config)
    blocks = _blocks(build, _BERT, settings, build.config.integer("num_hidden_layers", 12))
    head = _head(build, settings, "pooler.dense", "tanh", "classifier")
    types = build.config.integer("type_vocab_size", 2)
    return _network(build, settings, blocks, head, vocab_size=30522, types=types)


def roberta(build: Builder) -> TextNetwork:
    """RoBERTa, XLM-R and CamemBERT, which count positions from the padding id."""
    config, settings = build.config, EncoderSettings.read(build.config)
    blocks = _blocks(build, _BERT, settings, config.integer("num_hidden_layers", 12))
    head = _head(build, settings, "classifier.dense", "tanh", "classifier.out_proj")
    types, padding = config.integer("type_vocab_size", 2), config.integer("pad_token_id", 1, minimum=0)
    return _network(
        build, settings, blocks, head, masked=_ROBERTA_MASKED, vocab_size=50265, types=types, padding=padding
    )


def distilbert(build: Builder) -> TextNetwork:
    """DistilBERT, which renames BERT's settings and has no token types."""
    config = build.config
    heads = read_heads(config, config.alias("hidden_size", "dim"), config.alias("num_attention_heads", "n_heads"))
    activation = read_activation(config, "activation")
    settings = EncoderSettings(heads, config.integer("hidden_dim", 3072), activation, eps=1e-12)
    blocks = _blocks(build, _DISTILBERT, settings, config.integer(config.alias("num_hidden_layers", "n_layers"), 6))
    head = _head(build, settings, "pre_classifier", "relu", "classifier")
    return _network(build, settings, blocks, head, masked=_DISTILBERT_MASKED, vocab_size=30522)


def mpnet(build: Builder) -> TextNetwork:
    """MPNet, which adds one learned bias by distance to the scores of every block."""
    settings = EncoderSettings.read(build.config)
    bias = _relative_bias(build, settings.heads.count)
    blocks = _blocks(build, _MPNET, settings, build.config.integer("num_hidden_layers", 12), bias)
    head = _head(build, settings, "classifier.dense", "tanh", "classifier.out_proj")
    return _network(build, settings, blocks, head, masked=_ROBERTA_MASKED, vocab_size=30527, padding=_MPNET_PADDING)


def _relative_bias(build: Builder, heads: int) -> Tensor:
    """Each head's bias at each distance. Each direction has 8 buckets of one distance, then 8 that grow by √2."""
    name = "encoder.relative_attention_bias.weight"
    rows = build.config.integer("relative_attention_num_buckets", _MPNET_BUCKETS, minimum=_MPNET_BUCKETS)
    ahead = np.arange(-_MPNET_REACH, _MPNET_REACH + 1)
    # Comparing squares keeps the edges at 16, 32 and 64 exact, where a logarithm could round either way.
    far = 8 + np.searchsorted(64 << np.arange(1, 8), ahead * ahead, side="right")
    buckets = np.where(abs(ahead) < 8, abs(ahead), far) + (ahead > 0) * (_MPNET_BUCKETS // 2)
    return build.float32.upload(name, build.weights.take(name, (rows, heads))[buckets].T)


def _blocks(
    build: Builder, names: _Names, settings: EncoderSettings, layers: int, relative_bias: Tensor | None = None
) -> tuple[Block, ...]:
    width, inner = settings.width, settings.intermediate_size

    def block(prefix: str) -> Block:
        qkv = build.linear({prefix + name: width for name in names.qkv}, width, bias=True)
        out = build.linear({prefix + names.out: width}, width, bias=True)
        up = build.linear({prefix + names.up: inner}, width, bias=True, activation=settings.activation)
        return Block(
            SelfAttention(settings.heads, qkv, out, Scores(bias=relative_bias)),
            build.layer_norm(prefix + names.attention_norm, width, settings.eps),
            Mlp(up, build.linear({prefix + names.down: width}, inner, bias=True)),
            build.layer_norm(prefix + names.mlp_norm, width, settings.eps),
        )

    return tuple(block(names.prefix.format(index)) for index in range(layers))


def _head(build: Builder, settings: EncoderSettings, dense: str, activation: str, classifier: str) -> Head | None:
    if not build.classifies():
        return None
    return build.head(classifier, settings.width, build.dense(dense, settings.width, settings.width, activation))


def _network(
    build: Builder,
    settings: EncoderSettings,
    blocks: tuple[Block, ...],
    head: Head | None,
    *,
    vocab_size: int,
    masked: MaskedLayers = _BERT_MASKED,
    types: int = 0,
    padding: int | None = None,
) -> TextNetwork:
    config, width = build.config, settings.width
    first = 0 if padding is None else padding + 1
    rows = config.integer("max_position_embeddings", 512, minimum=first + 1)
    position_name, type_name = "embeddings.position_embeddings.weight", "embeddings.token_type_embeddings.weight"
    positions = build.weights.take(position_name, (rows, width))
    if types == 1:  # every token gains the same row, which needs no lookup of its own
        positions = positions + build.weights.take(type_name, (1, width))
    embedding = Embedding(
        build.tensor("embeddings.word_embeddings.weight", config.integer("vocab_size", vocab_size), width),
        build.upload(position_name, positions),
        build.tensor(type_name, types, width) if types > 1 else None,
        build.layer_norm("embeddings.LayerNorm", width, settings.eps),
    )
    return TextNetwork(
        embedding=embedding,
        blocks=blocks,
        head=head,
        token_heads=bert_style_heads(build, settings, masked, embedding.tokens),
        max_tokens=rows - first,
        padding_position=padding,
    )
