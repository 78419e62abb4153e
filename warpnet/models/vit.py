"""The Vision Transformer: square patches and a class token, through blocks whose norms come first."""

from dataclasses import replace

import numpy as np

from warpnet.checkpoint import Config
from warpnet.models.builder import BlockConfig, BlockNames, Builder
from warpnet.models.layers import Encoder, Projection
from warpnet.models.networks import ImageNetwork

# transformers saves the first names by default, and uses the second in memory.
_SAVED = BlockNames(
    prefix="encoder.layer.{}.",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    out="attention.output.dense",
    attention_norm="layernorm_before",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="layernorm_after",
)
_IN_MEMORY = _SAVED._replace(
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
    shape = replace(BlockConfig.read(config), norm_first=True, qkv_bias=config.flag("qkv_bias", True))
    width, channels = shape.width, config.integer("num_channels", 3)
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
    blocks = tuple(build.block(names, index, shape) for index in range(config.integer("num_hidden_layers", 12)))
    matrix = kernel.transpose(0, 2, 3, 1).reshape(width, -1)  # a patch's row is ordered by y, x and channel
    return ImageNetwork(
        image_size=image_size,
        channels=channels,
        patch_size=patch,
        projection=Projection(build.upload(f"{_PROJECTION}.weight", matrix), None),
        additions=weights.convert(_POSITIONS, additions, build.dtype),
        encoder=Encoder(blocks, build.norm("layernorm", width, shape.eps)),
        head=build.head("classifier", width) if build.classifies() else None,
    )


def _pair(config: Config, key: str, default: int) -> tuple[int, int]:
    """A height and a width, given as one number or two."""
    value = config.values.get(key)
    if not isinstance(value, list):
        value = [config.integer(key, default)] * 2
    if len(value) != 2:
        raise config.invalid(key, "a positive integer or a pair of them")
    height, width = (Config({key: size}, config.source).integer(key) for size in value)
    return height, width
