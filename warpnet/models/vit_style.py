"""The block of ViT, DINOv2, CLIP and SigLIP, whose norms come first, and how each of them embeds patches."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from warpnet.checkpoint import Config
from warpnet.core.operands import Norm, Scores
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.images import Size
from warpnet.models.layers import Forward, Mlp, Projection, SelfAttention, normalize
from warpnet.models.settings import EncoderSettings


@dataclass(frozen=True)
class Block:
    """Each sublayer reads its input through a norm, and adds to it."""

    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(normalize(x, self.attention_norm), forward, residual=x)
        return self.mlp(normalize(x, self.mlp_norm), residual=x)


class Names(NamedTuple):
    """What a checkpoint calls the layers of a block, after `prefix` with the block's number in it."""

    prefix: str
    norms: tuple[str, str]
    qkv: tuple[str, str, str]
    out: str
    up: tuple[str, ...] = ("mlp.fc1",)
    """A gated MLP has the gate and the up projection, apart or as one layer."""
    down: str = "mlp.fc2"
    gains: tuple[str, str] | None = None
    """The vectors that multiply what each sublayer adds."""


@dataclass(frozen=True)
class Style:
    """What all the blocks of one network share, besides its `EncoderSettings`."""

    names: Names
    qkv_bias: bool = True
    causal: bool = False
    gated: bool = False
    slope: float = 1.0
    """The activation is `f(slope * x) / slope`, with both factors in the weights."""


def read_block(build: Builder, settings: EncoderSettings, style: Style, index: int) -> Block:
    """The block with this number. Its norms' weights are folded into the projections."""
    names, width, inner = style.names, settings.width, settings.intermediate_size
    prefix = names.prefix.format(index)
    first, second = (prefix + name for name in names.norms)
    gains = [build.weights.take(prefix + name, (width,)) for name in names.gains] if names.gains else [1.0, 1.0]
    qkv_rows = {prefix + name: width for name in names.qkv}
    qkv = build.linear_after_norm(first, qkv_rows, width, bias=style.qkv_bias, norm_bias=True)
    out = build.scaled_linear(prefix + names.out, width, width, gains[0])
    up_rows = {prefix + name: inner * (1 + style.gated) // len(names.up) for name in names.up}
    up = build.linear_after_norm(second, up_rows, width, bias=True, norm_bias=True, gain=style.slope)
    down = build.scaled_linear(prefix + names.down, width, inner, gains[1], 1 / style.slope)
    attention = SelfAttention(settings.heads, qkv, out, Scores(causal=style.causal))
    mlp = Mlp(replace(up, activation=settings.activation, gated=style.gated), down)
    bare_norm = Norm("layer", settings.eps)
    return Block(bare_norm, attention, bare_norm, mlp)


class Patching(NamedTuple):
    """How a config cuts images."""

    image_size: Size
    patch: int
    channels: int

    @classmethod
    def read(cls, config: Config, default_patch: int) -> "Patching":
        """Patches must be square."""
        patch, patch_width = _pair(config, "patch_size", default_patch)
        if patch != patch_width:
            raise config.unsupported("patch_size", "patches must be square")
        return cls(_pair(config, "image_size", 224), patch, config.integer("num_channels", 3))

    @property
    def grid(self) -> Size:
        """The patches down and across an image."""
        return self.image_size[0] // self.patch, self.image_size[1] // self.patch

    @property
    def total(self) -> int:
        """The patches in an image."""
        return self.grid[0] * self.grid[1]

    def projection(self, build: Builder, name: str, width: int) -> Projection:
        """The convolution `name` without its bias, over the rows that `ops.Patches` gives."""
        kernel = build.weights.take(f"{name}.weight", (width, self.channels, self.patch, self.patch))
        return Projection(build.upload(f"{name}.weight", kernel.transpose(0, 2, 3, 1).reshape(width, -1)))


def _pair(config: Config, key: str, default: int) -> Size:
    """A height and a width, given as one number or two."""
    value = config.values.get(key)
    if not isinstance(value, list):
        value = [config.integer(key, default)] * 2
    if len(value) != 2:
        raise config.invalid(key, "a positive integer or a pair of them")
    height, width = (Config({key: size}, config.source).integer(key) for size in value)
    return height, width
