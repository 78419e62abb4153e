"""The Vision Transformer: square patches and a class token, through blocks whose norms come first."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core.operands import Norm
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.layers import Forward, Mlp, Projection, SelfAttention, normalize
from warpnet.models.networks import ImageNetwork, PatchAdditions
from warpnet.models.settings import EncoderSettings


@dataclass(frozen=True)
class Block:
    """Each sublayer reads its input through a norm, and adds to it. The norms' weights are in the projections."""

    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(normalize(x, self.attention_norm), forward, residual=x)
        return self.mlp(normalize(x, self.mlp_norm), residual=x)


class _Names(NamedTuple):
    """What a checkpoint calls the layers of a block, after `prefix` with the block's number in it."""

    prefix: str
    qkv: tuple[str, str, str]
    out: str
    up: str
    down: str


# transformers saves the first names by default, and uses the second in memory.
_SAVED = _Names(
    prefix="encoder.layer.{}.",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    out="attention.output.dense",
    up="intermediate.dense",
    down="output.dense",
)
_IN_MEMORY = _Names(
    prefix="layers.{}.",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.o_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)
_PROJECTION, _POSITIONS = "embeddings.patch_embeddings.projection", "embeddings.position_embeddings"


def vit(build: Builder) -> ImageNetwork:
    """ViT, whose classifier reads the class token's state and not the pooler."""
    config, weights = build.config, build.weights
    settings = EncoderSettings.read(config)
    width, channels = settings.width, config.integer("num_channels", 3)
    image_size, (patch, patch_width) = _pair(config, "image_size", 224), _pair(config, "patch_size", 16)
    if patch != patch_width:
        raise config.unsupported("patch_size", "patches must be square")

    kernel = weights.take(f"{_PROJECTION}.weight", (width, channels, patch, patch))
    patches = (image_size[0] // patch) * (image_size[1] // patch)
    additions = np.array(weights.take(_POSITIONS, (1, 1 + patches, width))[0])
    additions[0] += weights.take("embeddings.cls_token", (1, 1, width))[0, 0]
    additions[1:] += weights.take(f"{_PROJECTION}.bias", (width,))
    weights.ignore("embeddings.mask_token")

    names = _IN_MEMORY if "layers.0.layernorm_before.weight" in weights else _SAVED
    blocks = tuple(_block(build, names, index, settings) for index in range(config.integer("num_hidden_layers", 12)))
    matrix = kernel.transpose(0, 2, 3, 1).reshape(width, -1)  # a patch's row is ordered by y, x and channel
    return ImageNetwork(
        image_size=image_size,
        channels=channels,
        patch_size=patch,
        projection=Projection(build.upload(f"{_PROJECTION}.weight", matrix)),
        additions=PatchAdditions(weights.convert(_POSITIONS, additions, build.dtype)),
        blocks=blocks,
        final_norm=build.layer_norm("layernorm", width, settings.eps),
        head=build.head("classifier", width) if build.classifies() else None,
    )


def _block(build: Builder, names: _Names, index: int, settings: EncoderSettings) -> Block:
    prefix, width, inner = names.prefix.format(index), settings.width, settings.intermediate_size
    qkv_rows, qkv_bias = {prefix + name: width for name in names.qkv}, build.config.flag("qkv_bias", True)
    qkv = build.linear_after_norm(f"{prefix}layernorm_before", qkv_rows, width, bias=qkv_bias, norm_bias=True)
    out = build.linear({prefix + names.out: width}, width, bias=True)
    up_rows = {prefix + names.up: inner}
    up = build.linear_after_norm(f"{prefix}layernorm_after", up_rows, width, bias=True, norm_bias=True)
    mlp = Mlp(replace(up, activation=settings.activation), build.linear({prefix + names.down: width}, inner, bias=True))
    bare_norm = Norm("layer", settings.eps)
    return Block(bare_norm, SelfAttention(settings.heads, qkv, out), bare_norm, mlp)


def _pair(config: Config, key: str, default: int) -> tuple[int, int]:
    """A height and a width, given as one number or two."""
    value = config.values.get(key)
    if not isinstance(value, list):
        value = [config.integer(key, default)] * 2
    if len(value) != 2:
        raise config.invalid(key, "a positive integer or a pair of them")
    height, width = (Config({key: size}, config.source).integer(key) for size in value)
    return height, width
