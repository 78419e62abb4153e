"""The Vision Transformer and DINOv2: square patches and a class token, through blocks whose norms come first."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Sequences
from warpnet.core.ops import Concat
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.images import PatchAdditions, PatchNetwork, Size
from warpnet.models.layers import Head
from warpnet.models.networks import Embedder
from warpnet.models.settings import EncoderSettings, require_values
from warpnet.models.vit_style import Names, Patching, Style, read_block

# transformers saves the first names of attention's layers by default, and uses the second in memory.
_SAVED_QKV = ("attention.attention.query", "attention.attention.key", "attention.attention.value")
_QKV = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
_SAVED_OUT, _OUT = "attention.output.dense", "attention.o_proj"
_NORMS = ("layernorm_before", "layernorm_after")
_PROJECTION, _POSITIONS = "embeddings.patch_embeddings.projection", "embeddings.position_embeddings"


def vit(build: Builder) -> PatchNetwork:
    """ViT, whose classifier reads the class token's state and not the pooler."""
    names = Names("encoder.layer.{}.", _NORMS, _SAVED_QKV, _SAVED_OUT, ("intermediate.dense",), "output.dense")
    if "layers.0.layernorm_before.weight" in build.weights:
        names = Names("layers.{}.", _NORMS, _QKV, _OUT)
    settings, patching = EncoderSettings.read(build.config), Patching.read(build.config, 16)
    network = _network(build, settings, patching, Style(names))
    return replace(network, head=build.head("classifier", settings.width) if build.classifies() else None)


@dataclass(frozen=True)
class _ClassAndPatches(Head):
    """Reads the class token's state beside the mean of the patches'."""

    def pool(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        states = hidden.to(dtype="float32").reshape(sequences.count, -1, hidden.shape[1])
        return Concat((states[:, 0], states[:, 1:].mean(1)), 1).run()


def dinov2(build: Builder) -> PatchNetwork:
    """DINOv2, which takes images of any size by resizing its table of positions. Its vector is the class token's."""
    config, weights = build.config, build.weights
    settings = EncoderSettings.read(config, default_eps=1e-6)
    require_values(config, {"head_dim": settings.heads.size})
    settings = replace(settings, intermediate_size=int(settings.width * config.number("mlp_ratio", 4)))
    qkv, out = (_QKV, _OUT) if f"encoder.layer.0.{_OUT}.weight" in weights else (_SAVED_QKV, _SAVED_OUT)
    names = Names("encoder.layer.{}.", ("norm1", "norm2"), qkv, out)
    names = names._replace(gains=("layer_scale1.lambda1", "layer_scale2.lambda1"))
    if gated := config.flag("use_swiglu_ffn", False):
        inner = (int(settings.intermediate_size * 2 / 3) + 7) // 8 * 8
        settings = replace(settings, intermediate_size=inner, activation="silu")
        names = names._replace(up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")
        if "encoder.layer.0.mlp.weights_in.weight" in weights:
            names = names._replace(up=("mlp.weights_in",), down="mlp.weights_out")
    patching = Patching.read(config, 14)
    if patching.grid[0] != patching.grid[1]:
        raise config.unsupported("image_size", "the table of positions must be square")
    plain = build.head("classifier", 2 * settings.width) if build.classifies() else None
    head = plain and _ClassAndPatches(plain.labels, plain.classifier, pooling="mean")
    network = _network(build, settings, patching, Style(names, gated=gated))
    return replace(network, image_size=None, head=head, embedder=Embedder("first"))


def _network(build: Builder, settings: EncoderSettings, patching: Patching, style: Style) -> PatchNetwork:
    config, weights, width = build.config, build.weights, settings.width
    projection = patching.projection(build, _PROJECTION, width)
    additions = np.array(weights.take(_POSITIONS, (1, 1 + patching.total, width))[0])
    additions[0] += weights.take("embeddings.cls_token", (1, 1, width))[0, 0]
    additions[1:] += weights.take(f"{_PROJECTION}.bias", (width,))
    weights.ignore("embeddings.mask_token")
    style = replace(style, qkv_bias=config.flag("qkv_bias", True))
    return PatchNetwork(
        image_size=patching.image_size,
        channels=patching.channels,
        patch_size=patching.patch,
        projection=projection,
        additions=PatchAdditions(partial(_resized, weights.convert(_POSITIONS, additions, build.dtype), patching.grid)),
        blocks=tuple(read_block(build, settings, style, i) for i in range(config.integer("num_hidden_layers", 12))),
        final_norm=build.layer_norm("layernorm", width, settings.eps),
    )


def _resized(rows: Array, stored: Size, grid: Size) -> Array:
    """The class token's row, then the `stored` grid's rows stretched over another."""
    if grid == stored:
        return rows
    down, across = map(_bicubic, stored, grid)
    lines = (down @ rows[1:].astype(np.float64).reshape(stored[0], -1)).reshape(grid[0], stored[1], -1)
    return np.concatenate([rows[:1], (across @ lines).reshape(-1, rows.shape[1]).astype(rows.dtype)])


def _bicubic(old: int, new: int) -> Array:
    """The matrix of PyTorch's bicubic resize: Keys' kernel with a = -0.75, centres aligned and the edges repeated."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = abs(centres - taps), -0.75
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix
