"""ModernBERT: norms first, rotary positions, a gated MLP, and local attention in most blocks."""

from dataclasses import replace

from warpnet.checkpoint import Config
from warpnet.models import rope
from warpnet.models.builder import BlockConfig, BlockNames, Builder, read_activation, read_heads
from warpnet.models.layers import Encoder, Head
from warpnet.models.networks import TextNetwork

MAX_POSITIONS = 1 << 18  # no stored tensor bounds this setting, and the rotary tables grow with it

_NAMES = BlockNames("layers.{}.", ("attn.Wqkv",), "attn.Wo", "attn_norm", "mlp.Wi", "mlp.Wo", "mlp_norm")
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_THETAS = {_GLOBAL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}
_POOLING = {"cls": "first", "mean": "mean"}


def modernbert(build: Builder) -> TextNetwork:
    """ModernBERT."""
    config = build.config
    shape = BlockConfig(
        read_heads(config),
        config.integer("intermediate_size", 1152),
        read_activation(config, "hidden_activation"),
        config.number("norm_eps", 1e-5),
        norm_first=True,
        gated=True,
        qkv_bias=config.flag("attention_bias", False),
        out_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
        norm_bias=config.flag("norm_bias", False),
    )
    if shape.heads.size % 2:
        raise config.invalid("num_attention_heads", "such that heads have an even width, which rotation needs")
    max_tokens = config.integer("max_position_embeddings", 8192, maximum=MAX_POSITIONS)
    tables = {
        kind: build.float32.upload(
            kind, rope.table([(max_tokens, rope.frequencies(_theta(config, kind), shape.heads.size))])
        )
        for kind in _THETAS
    }
    reach = min(config.integer("local_attention", 128) // 2, max_tokens)
    blocks = []
    for index in range(layers := config.integer("num_hidden_layers", 22)):
        kind = _layer_type(config, index, layers)
        block = build.block(_NAMES if index else _NAMES._replace(attention_norm=None), index, shape)
        blocks.append(replace(block, rotary_table=tables[kind], window=reach + 1 if kind == _LOCAL else None))
    return TextNetwork(
        word_table=build.tensor("embeddings.tok_embeddings.weight", config.integer("vocab_size", 50368), shape.width),
        position_table=None,
        type_table=None,
        embedding_norm=build.norm("embeddings.norm", shape.width, shape.eps, bias=shape.norm_bias),
        encoder=Encoder(tuple(blocks), build.norm("final_norm", shape.width, shape.eps, bias=shape.norm_bias)),
        head=_head(build, shape) if build.classifies() else None,
        max_tokens=max_tokens,
    )


def _layer_type(config: Config, index: int, layers: int) -> str:
    if "layer_types" not in config:
        return _LOCAL if index % config.integer("global_attn_every_n_layers", 3) else _GLOBAL
    kinds = config.texts("layer_types")
    if len(kinds) != layers or kinds[index] not in _THETAS:
        raise config.invalid("layer_types", f"{_GLOBAL} or {_LOCAL} for each of num_hidden_layers, {layers}")
    return kinds[index]


def _theta(config: Config, kind: str) -> float:
    """The rotary base for one type of layer, from the nested settings or else the older flat ones."""
    nested = config.section("rope_parameters")
    if not set(nested.values) <= set(_THETAS):
        raise config.invalid("rope_parameters", f"an object with the keys {_GLOBAL} and {_LOCAL}")
    if config.section("rope_scaling").values:
        raise config.unsupported("rope_scaling", "only unscaled rotary positions are implemented")
    parameters = nested.section(kind)
    for key in ("rope_type", "type"):
        parameters.choice(key, ("default",), "default")
    if "rope_theta" in parameters:
        return parameters.number("rope_theta", minimum=1)
    key, default = _THETAS[kind]
    if kind == _LOCAL and key in config.values and key not in config:  # an explicit null shares the global base
        return _theta(config, _GLOBAL)
    return config.number(key, default, minimum=1)


def _head(build: Builder, shape: BlockConfig) -> Head:
    config, width = build.config, shape.width
    activation, bias = read_activation(config, "classifier_activation"), config.flag("classifier_bias", False)
    return replace(
        build.head("classifier", width, build.float32.linear("head.dense", width, width, activation, bias=bias)),
        norm=build.float32.norm("head.norm", width, shape.eps, bias=shape.norm_bias),
        pooling=_POOLING[config.choice("classifier_pooling", _POOLING, "cls")],
    )
