"""ModernBERT: norms first, rotary positions, a gated MLP, and local attention in most blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from warpnet.checkpoint import Config
from warpnet.core.operands import Norm, Scores
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.layers import Embedding, Forward, Head, Mlp, Projection, SelfAttention, normalize, rope
from warpnet.models.networks import TextNetwork
from warpnet.models.settings import FULL, SLIDING, layer_type, read_activation, read_heads
from warpnet.models.token_heads import MaskedLayers, TokenHead, TokenHeads, has_class, vocabulary_projection

MAX_POSITIONS = 1 << 18  # no stored tensor bounds this setting, and a GPU's rotary tables grow with it

_THETAS = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}
_POOLING = {"cls": "first", "mean": "mean"}
_TOKEN_TABLE = "embeddings.tok_embeddings.weight"
_HEAD = MaskedLayers("head.dense", "head.norm", "decoder")


@dataclass(frozen=True)
class Block:
    """Each sublayer reads its input through a norm, and adds to it. The norms' weights are in the projections."""

    attention_norm: Norm | None
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(normalize(x, self.attention_norm), forward, residual=x)
        return self.mlp(normalize(x, self.mlp_norm), residual=x)


def modernbert(build: Builder) -> TextNetwork:
    """ModernBERT."""
    config = build.config
    heads, inner = read_heads(config), config.integer("intermediate_size", 1152)
    width, activation = heads.count * heads.size, read_activation(config, "hidden_activation")
    eps, layers = config.number("norm_eps", 1e-5), config.integer("num_hidden_layers", 22)
    bias, mlp_bias, norm_bias = (config.flag(key, False) for key in ("attention_bias", "mlp_bias", "norm_bias"))
    if heads.size % 2:
        raise config.invalid("num_attention_heads", "such that heads have an even width, which rotation needs")
    max_tokens = config.integer("max_position_embeddings", 8192, maximum=MAX_POSITIONS)
    tables = {
        kind: build.rotary_table(rope.Rope(rope.frequencies(_theta(config, kind), heads.size), max_tokens))
        for kind in _THETAS
    }
    reach = min(config.integer("sliding_window", config.integer("local_attention", 128) // 2, minimum=0), max_tokens)
    bare_norm = Norm("layer", eps)

    def block(index: int) -> Block:
        name, kind = f"layers.{index}", layer_type(config, index, layers)
        kind = kind or (SLIDING if index % config.integer("global_attn_every_n_layers", 3) else FULL)
        qkv_rows, up_rows = {f"{name}.attn.Wqkv": 3 * width}, {f"{name}.mlp.Wi": 2 * inner}
        if index:
            qkv = build.linear_after_norm(f"{name}.attn_norm", qkv_rows, width, bias=bias, norm_bias=norm_bias)
        else:  # which follows the embedding's norm
            qkv = build.linear(qkv_rows, width, bias=bias)
        up = build.linear_after_norm(f"{name}.mlp_norm", up_rows, width, bias=mlp_bias, norm_bias=norm_bias)
        out = build.linear({f"{name}.attn.Wo": width}, width, bias=bias)
        down = build.linear({f"{name}.mlp.Wo": width}, inner, bias=mlp_bias)
        return Block(
            bare_norm if index else None,
            SelfAttention(heads, qkv, out, Scores(window=reach + 1 if kind == SLIDING else None), tables[kind]),
            bare_norm,
            Mlp(replace(up, activation=activation, gated=True), down),
        )

    blocks = tuple(map(block, range(layers)))
    tokens = build.tensor(_TOKEN_TABLE, config.integer("vocab_size", 50368), width)
    return TextNetwork(
        embedding=Embedding(tokens, norm=build.layer_norm("embeddings.norm", width, eps, bias=norm_bias)),
        blocks=blocks,
        final_norm=build.layer_norm("final_norm", width, eps, bias=norm_bias),
        head=_head(build, width, eps, norm_bias) if build.classifies() else None,
        token_heads=_token_heads(build, tokens, eps, norm_bias),
        max_tokens=max_tokens,
    )


def _theta(config: Config, kind: str) -> float:
    """The rotary base for one type of layer, from the nested settings or else the older flat ones."""
    nested = config.section("rope_parameters")
    if not set(nested.values) <= set(_THETAS):
        raise config.invalid("rope_parameters", f"an object with the keys {FULL} and {SLIDING}")
    if config.section("rope_scaling").values:
        raise config.unsupported("rope_scaling", "only unscaled rotary positions are implemented")
    parameters = nested.section(kind)
    for key in ("rope_type", "type"):
        parameters.choice(key, ("default",), "default")
    if "rope_theta" in parameters:
        return parameters.number("rope_theta", minimum=1)
    key, default = _THETAS[kind]
    if kind == SLIDING and key in config.values and key not in config:  # an explicit null shares the global base
        return _theta(config, FULL)
    return config.number(key, default, minimum=1)


def _head_start(build: Builder, width: int, eps: float, norm_bias: bool) -> tuple[Projection, Norm]:
    """The layer and the norm with which every head begins."""
    config = build.config
    activation, bias = read_activation(config, "classifier_activation"), config.flag("classifier_bias", False)
    dense = build.dense(_HEAD.dense, width, width, activation, bias=bias)
    return dense, build.float32.layer_norm(_HEAD.norm, width, eps, bias=norm_bias)


def _head(build: Builder, width: int, eps: float, norm_bias: bool) -> Head:
    dense, norm = _head_start(build, width, eps, norm_bias)
    pooling = _POOLING[build.config.choice("classifier_pooling", _POOLING, "cls")]
    return replace(build.head("classifier", width, dense), norm=norm, pooling=pooling)


def _token_heads(build: Builder, table: Tensor, eps: float, norm_bias: bool) -> TokenHeads:
    width = table.shape[1]

    def ending_in(out: Projection, labels: tuple[str, ...] = ()) -> TokenHead:
        return TokenHead(out, *_head_start(build, width, eps, norm_bias), labels)

    def tagger() -> TokenHead:
        head = build.head("classifier", width)
        return ending_in(head.classifier, head.labels)

    def filler() -> TokenHead:
        bias = build.config.flag("decoder_bias", True)
        return ending_in(vocabulary_projection(build, _HEAD, table, _TOKEN_TABLE, bias=bias))

    readers: dict[str, Callable[[], TokenHead]] = {}
    if "classifier.weight" not in build.weights:
        if f"{_HEAD.dense}.weight" in build.weights:
            readers["fill_mask"] = filler
    elif has_class(build, "ForTokenClassification"):
        readers["tag"] = tagger
    elif has_class(build, "ForQuestionAnswering"):
        readers["answer"] = lambda: ending_in(build.dense("classifier", 2, width, None))
    return TokenHeads(readers)
