"""Nomic BERT: BERT's blocks with rotary positions, a gated MLP and no biases."""

from warpnet.checkpoint import Config
from warpnet.models.builder import Builder
from warpnet.models.families.bert import Block
from warpnet.models.layers import Embedding, Mlp, SelfAttention
from warpnet.models.networks import TextNetwork
from warpnet.models.settings import EncoderSettings, read_encoder_rope, require_values
from warpnet.models.token_heads import MaskedLayers, bert_style_heads

_MASKED = MaskedLayers(
    "cls.predictions.transform.dense",
    "cls.predictions.transform.layer_norm",
    "cls.predictions.decoder",
    "cls.predictions.bias",
)
_THETA = 1000.0
_GATES = {"silu": "swiglu", "gelu": "geglu"}


def nomic_bert(build: Builder) -> TextNetwork:
    """nomic-embed-text, under the names in which it is published and in which transformers saves it."""
    config, settings = build.config, EncoderSettings.read(build.config, "silu")
    width, inner, layers = settings.width, settings.intermediate_size, config.integer("num_hidden_layers", 12)
    rope = read_encoder_rope(config, settings.heads, 2048, _THETA)
    _check_authors_settings(config, settings, layers, rope.max_tokens)
    table = build.rotary_table(rope)

    def block(name: str) -> Block:
        qkv = build.linear({f"{name}.attn.Wqkv": 3 * width}, width, bias=False)
        out = build.linear({f"{name}.attn.out_proj": width}, width, bias=False)
        gate_and_up = {f"{name}.mlp.fc12": inner, f"{name}.mlp.fc11": inner}
        up = build.linear(gate_and_up, width, bias=False, activation=settings.activation, gated=True)
        return Block(
            SelfAttention(settings.heads, qkv, out, rope=table),
            build.layer_norm(f"{name}.norm1", width, settings.eps),
            Mlp(up, build.linear({f"{name}.mlp.fc2": width}, inner, bias=False)),
            build.layer_norm(f"{name}.norm2", width, settings.eps),
        )

    blocks = tuple(block(f"encoder.layers.{index}") for index in range(layers))
    embedding = Embedding(
        build.tensor("embeddings.word_embeddings.weight", config.integer("vocab_size", 30528), width),
        types=build.tensor("embeddings.token_type_embeddings.weight", config.integer("type_vocab_size", 2), width),
        norm=build.layer_norm("emb_ln", width, settings.eps),
    )
    head = None
    if build.classifies():
        head = build.head("classifier", width, build.dense("pooler.dense", width, width, "tanh"))
    heads = bert_style_heads(build, settings, _MASKED, embedding.tokens)
    return TextNetwork(embedding=embedding, blocks=blocks, head=head, token_heads=heads, max_tokens=rope.max_tokens)


def _check_authors_settings(config: Config, settings: EncoderSettings, layers: int, max_tokens: int) -> None:
    """A config may keep the settings of its authors' own code, which must describe the same network."""
    theta = config.section("rope_parameters").number("rope_theta", config.number("rope_theta", _THETA))
    same: dict[str, object] = {
        "n_embd": settings.width,
        "n_head": settings.heads.count,
        "n_inner": settings.intermediate_size,
        "n_layer": layers,
        "activation_function": _GATES.get(settings.activation),
        "layer_norm_epsilon": settings.eps,
        "rotary_emb_base": theta,
        "rotary_emb_fraction": 1,
        "scale_attn_weights": True,
        "rotary_emb_scale_base": None,
        "moe_every_n_layers": 0,
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx"), False),
    }
    if max_tokens > config.integer("max_trained_positions", 2048):  # up to which that code scales nothing
        same["rotary_scaling_factor"] = None
    require_values(config, same)
