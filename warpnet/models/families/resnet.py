"""ResNet: blocks of convolutions around a shortcut. Each batch norm is folded into the convolution before it."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from warpnet.checkpoint import Config
from warpnet.core import ops
from warpnet.core.ops.convolve import Slide
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.images import ImageNetwork, Size
from warpnet.models.layers import Head
from warpnet.models.layers.convolution import Convolution
from warpnet.models.settings import read_activation

_BATCH_NORM_EPS = 1e-5
_HALVING = Slide(stride=(2, 2), before=(1, 1), after=(1, 1))


@dataclass(frozen=True)
class Block:
    """The last convolution adds the block's input, or the shortcut's view of it, before its activation."""

    layers: tuple[Convolution, ...]
    shortcut: Convolution | None

    def __call__(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x) if self.shortcut else x
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.layers[-1](x, residual=residual)


@dataclass(frozen=True, kw_only=True, eq=False)
class ResNet(ImageNetwork):
    """Its hidden states are the pixels of the last feature map, line by line."""

    stem: Convolution
    stages: tuple[Block, ...]

    @property
    def hidden_size(self) -> int:
        return self.stages[-1].layers[-1].weight.shape[0]

    @cached_property
    def scratch_bytes_per_token(self) -> int:
        """Three float32 feature maps of the stem's result or of the first block's, whichever is larger."""
        first = self.stages[0].layers[-1].weight.shape[0]
        return 3 * 4 * max(8 * 8 * self.stem.weight.shape[0], 4 * 4 * first)

    def tokens(self, size: Size) -> int:
        halvings = 2 + sum(layer.slide.stride[0] == 2 for block in self.stages for layer in block.layers)
        return -(-size[0] >> halvings) * -(-size[1] >> halvings)

    def batch_tokens(self, size: Size) -> int:
        """As many as a ViT would make of it, since the early layers are large."""
        return -(-size[0] // 16) * -(-size[1] // 16)

    def states(self, pixels: Tensor, scale: Tensor, offset: Tensor, first_only: bool) -> Tensor:
        x = self.stem(ops.Pixels(pixels, scale, offset, self.stem.weight.dtype).run())
        x = ops.PoolWindows(x, "max", (3, 3), _HALVING).run()
        for block in self.stages:
            x = block(x)
        return x.flatten(0, 2)


def resnet(build: Builder) -> ResNet:
    """transformers' ResNet, whose classifier reads the mean of the last feature map."""
    config = build.config
    widths, depths = _sizes(config, "hidden_sizes", (256, 512, 1024, 2048)), _sizes(config, "depths", (3, 4, 6, 3))
    if len(widths) != len(depths):
        raise config.invalid("depths", f"as long as hidden_sizes, {len(widths)}")
    activation = read_activation(config, "hidden_act", "relu")
    channels, width = config.integer("num_channels", 3), config.integer("embedding_size", 64)
    stem = _convolution(build, "embedder.embedder", channels, width, 7, 2, activation)
    blocks = []
    for stage, (out, depth) in enumerate(zip(widths, depths, strict=True)):
        halves = stage > 0 or config.flag("downsample_in_first_stage", False)
        for index in range(depth):
            name, stride = f"encoder.stages.{stage}.layers.{index}", 2 if halves and not index else 1
            blocks.append(_block(build, name, width, out, stride, activation))
            width = out
    build.weights.ignore(suffixes=(".num_batches_tracked",))
    head = _head(build, width) if build.classifies() else None
    return ResNet(blocks=(), image_size=None, channels=channels, stem=stem, stages=tuple(blocks), head=head)


def _head(build: Builder, width: int) -> Head:
    """In float32, so wide a layer would take a fifth of a large batch's time."""
    labels = build.head("classifier.1", width).labels
    return Head(labels, build.linear({"classifier.1": len(labels)}, width, bias=True), pooling="mean")


def _block(build: Builder, name: str, width: int, out: int, stride: int, activation: str) -> Block:
    """Whatever `hidden_act` is, the activations inside a block are ReLUs."""
    config, conv = build.config, partial(_convolution, build)
    if config.choice("layer_type", ("basic", "bottleneck"), "bottleneck") == "basic":
        layers = [(width, out, 3, stride, "relu"), (out, out, 3, 1, activation)]
    else:
        first, second = (stride, 1) if config.flag("downsample_in_bottleneck", False) else (1, stride)
        inner = out // 4
        layers = [(width, inner, 1, first, "relu"), (inner, inner, 3, second, "relu"), (inner, out, 1, 1, activation)]
    shortcut = conv(f"{name}.shortcut", width, out, 1, stride, None) if width != out or stride > 1 else None
    return Block(tuple(conv(f"{name}.layer.{index}", *layer) for index, layer in enumerate(layers)), shortcut)


def _convolution(
    build: Builder, name: str, channels: int, out: int, size: int, stride: int, activation: str | None
) -> Convolution:
    weight = build.weights.take(f"{name}.convolution.weight", (out, channels, size, size))
    gain, shift, mean, variance = (
        build.weights.take(f"{name}.normalization.{part}", (out,))
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = gain / np.sqrt(variance + _BATCH_NORM_EPS)
    padding = size // 2, size // 2
    return Convolution(
        build.upload(f"{name}.convolution.weight", weight.transpose(0, 2, 3, 1) * gain[:, None, None, None]),
        build.upload(f"{name}.normalization.bias", shift - mean * gain),
        Slide((stride, stride), padding, padding),
        activation,
    )


def _sizes(config: Config, key: str, default: tuple[int, ...]) -> list[int]:
    values = config.values[key] if key in config else list(default)
    if not isinstance(values, list) or not values or not all(type(value) is int and value > 0 for value in values):
        raise config.invalid(key, "a list of positive integers")
    return values
