"""CLIP and SigLIP: a transformer for images and one for texts, whose vectors lie in one space."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core import ops
from warpnet.core.operands import Heads, Norm, Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models.builder import Builder
from warpnet.models.images import PatchAdditions, PatchNetwork, TextTower
from warpnet.models.layers import Embedding, Mlp, Projection, normalize
from warpnet.models.networks import Embedder
from warpnet.models.settings import EncoderSettings
from warpnet.models.vit_style import Block, Names, Patching, Style, read_block

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_QUICK_GELU = 1.702  # x * sigmoid(1.702 * x), which is a SiLU between two factors
_CLIP = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_CLIP_TEXT = {**_CLIP, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_SIGLIP = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_PATCHES, _POSITIONS = "vision_model.embeddings.patch_embedding", "vision_model.embeddings.position_embedding.weight"


class _Tower(NamedTuple):
    """One of the two transformers."""

    config: Config
    settings: EncoderSettings
    style: Style

    @classmethod
    def read(cls, whole: Config, kind: str, defaults: dict[str, object]) -> "_Tower":
        key = f"{kind}_config_dict" if f"{kind}_config_dict" in whole else f"{kind}_config"  # the older key wins
        stated = {name: value for name, value in whole.section(key).values.items() if value is not None}
        values, slope = defaults | stated, 1.0
        if values["hidden_act"] == "quick_gelu":
            values["hidden_act"], slope = "silu", _QUICK_GELU
        config = Config(values, whole.source, f"{key}.")
        names = Names(f"{kind}_model.encoder.layers.{{}}.", ("layer_norm1", "layer_norm2"), _QKV, "self_attn.out_proj")
        return cls(config, EncoderSettings.read(config), Style(names, slope=slope))

    def blocks(self, build: Builder, causal: bool = False) -> tuple[Block, ...]:
        layers, style = self.config.integer("num_hidden_layers", 12), replace(self.style, causal=causal)
        return tuple(read_block(build, self.settings, style, index) for index in range(layers))

    def norm(self, build: Builder, name: str) -> Norm:
        return build.layer_norm(name, self.settings.width, self.settings.eps)

    def embedding(self, build: Builder, vocabulary: int, positions: int) -> Embedding:
        def table(kind: str, key: str, default: int) -> Tensor:
            name = f"text_model.embeddings.{kind}_embedding.weight"
            return build.tensor(name, self.config.integer(key, default), self.settings.width)

        tokens = table("token", "vocab_size", vocabulary)
        return Embedding(tokens, table("position", "max_position_embeddings", positions))


def clip(build: Builder) -> PatchNetwork:
    """Projects the class token's state, and that of the token that ends a text."""
    _refuse_classifier(build)
    vision, text = _Tower.read(build.config, "vision", _CLIP), _Tower.read(build.config, "text", _CLIP_TEXT)
    width, patching = vision.settings.width, Patching.read(vision.config, 32)
    additions = np.array(build.weights.take(_POSITIONS, (1 + patching.total, width)))
    additions[0] += build.weights.take("vision_model.embeddings.class_embedding", (width,))
    additions = build.weights.convert(_POSITIONS, additions, build.dtype)
    size = build.config.integer("projection_dim", 512)
    embedding = text.embedding(build, 49408, 77)
    return PatchNetwork(
        image_size=patching.image_size,
        channels=patching.channels,
        patch_size=patching.patch,
        projection=patching.projection(build, _PATCHES, width),
        additions=PatchAdditions(lambda _: additions),
        first_norm=vision.norm(build, "vision_model.pre_layrnorm"),
        blocks=vision.blocks(build),
        embedder=Embedder(
            "first",
            vision.norm(build.float32, "vision_model.post_layernorm"),
            build.linear({"visual_projection": size}, width, bias=False),
        ),
        text=_text_tower(
            build,
            text,
            embedding,
            build.linear({"text_projection": size}, text.settings.width, bias=False),
            partial(_up_to_end, text.config.integer("eos_token_id", 49407, minimum=0)),
            causal=True,
        ),
    )


def _up_to_end(end: int, ids: list[int], _: int | None) -> list[int]:
    """No later token changes the first end token's state. Early configs name 2 for it, but mean the highest id."""
    end = max(ids) if end == 2 else end
    if end not in ids:
        raise UnsupportedError(f"CLIP embeds a text from its end token, {end}, which an input lacks; add that token")
    return ids[: ids.index(end) + 1]


@dataclass(frozen=True, kw_only=True)
class _AttentionPooling(Embedder):
    """One learned query attends to an image's states, and an MLP adds to the result."""

    heads: Heads
    query: Tensor
    keys: Projection
    values: Projection
    out: Projection
    mlp: Mlp

    def __call__(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        queries = ops.Select(self.query, (sequences.count, self.query.size), (0, 1)).run()
        mixed = ops.Attention((queries, self.keys(hidden), self.values(hidden)), self.heads, sequences).run()
        x = self.out(mixed)
        return self.mlp(normalize(x, self.norm), residual=x).to(dtype="float32")


def siglip(build: Builder) -> PatchNetwork:
    """Pools an image's patches by attention, and projects the last state of a text that is padded to full length."""
    _refuse_classifier(build)
    vision, text = _Tower.read(build.config, "vision", _SIGLIP), _Tower.read(build.config, "text", _SIGLIP)
    width, patching, take = vision.settings.width, Patching.read(vision.config, 16), build.weights.take
    if not vision.config.flag("vision_use_head", True):
        raise vision.config.unsupported("vision_use_head", "without its head, the model gives no vector for an image")
    if text.config.integer("projection_size", text.settings.width) != width:
        raise text.config.invalid("projection_size", f"{width}, the width of an image's vector")
    additions = take(_POSITIONS, (patching.total, width)) + take(f"{_PATCHES}.bias", (width,))
    additions = build.weights.convert(_POSITIONS, additions, build.dtype)
    embedding = text.embedding(build, 32000, 64)
    assert embedding.positions is not None
    padded = partial(_padded, embedding.positions.shape[0], text.config.integer("pad_token_id", 1, minimum=0))
    return PatchNetwork(
        image_size=patching.image_size,
        channels=patching.channels,
        patch_size=patching.patch,
        class_token=False,
        projection=patching.projection(build, _PATCHES, width),
        additions=PatchAdditions(lambda _: additions),
        blocks=vision.blocks(build),
        final_norm=vision.norm(build, "vision_model.post_layernorm"),
        embedder=_attention_pooling(build, vision),
        text=_text_tower(
            build, text, embedding, build.linear({"text_model.head": width}, text.settings.width, bias=True), padded
        ),
    )


def _padded(length: int, usual_padding: int, ids: list[int], padding: int | None) -> list[int]:
    """SigLIP was trained only on such sequences, and attends to their padding."""
    return ids + [usual_padding if padding is None else padding] * (length - len(ids))


def _attention_pooling(build: Builder, vision: _Tower) -> _AttentionPooling:
    name, take, settings, slope = "vision_model.head", build.weights.take, vision.settings, vision.style.slope
    width, inner, joined = settings.width, settings.intermediate_size, f"{name}.attention.in_proj"
    matrices, biases = (
        np.split(take(f"{joined}_weight", (3 * width, width)), 3),
        np.split(take(f"{joined}_bias", (3 * width,)), 3),
    )
    keys, values = (
        Projection(build.upload(f"{joined}_weight", matrices[part]), build.upload(f"{joined}_bias", biases[part]))
        for part in (1, 2)
    )
    up = replace(build.scaled_linear(f"{name}.mlp.fc1", inner, width, slope), activation=settings.activation)
    return _AttentionPooling(
        pooling="mean",
        norm=vision.norm(build, f"{name}.layernorm"),
        heads=settings.heads,
        query=build.upload(f"{name}.probe", matrices[0] @ take(f"{name}.probe", (1, 1, width))[0, 0] + biases[0]),
        keys=keys,
        values=values,
        out=build.linear({f"{name}.attention.out_proj": width}, width, bias=True),
        mlp=Mlp(up, build.scaled_linear(f"{name}.mlp.fc2", width, inner, input_gain=1 / slope)),
    )


def _text_tower(
    build: Builder,
    text: _Tower,
    embedding: Embedding,
    projection: Projection,
    prepare: partial[list[int]],
    causal: bool = False,
) -> TextTower:
    assert embedding.positions is not None
    return TextTower(
        embedding=embedding,
        max_tokens=embedding.positions.shape[0],
        blocks=text.blocks(build, causal),
        final_norm=text.norm(build, "text_model.final_layer_norm"),
        causal=causal,
        embedder=Embedder("last", projection=projection),
        prepare=prepare,
    )


def _refuse_classifier(build: Builder) -> None:
    if build.classifies():
        raise build.config.unsupported("architectures", "this family embeds images and texts, and has no classifier")
