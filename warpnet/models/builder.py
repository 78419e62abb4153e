"""Turns a checkpoint's settings and tensors into layers on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint import Config, Weights
from warpnet.checkpoint.mapped import release
from warpnet.core.backend import Backend
from warpnet.core.dtypes import NUMPY, Array
from warpnet.core.operands import MAX_HEAD_SIZE, Heads, Matrix, Norm
from warpnet.core.tensor import Shape, Tensor
from warpnet.models.layers import Block, Head, Projection

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "tanh": "tanh",
}


def read_activation(config: Config, key: str, default: str = "gelu") -> str:
    """The op's name for the activation that transformers knows by this setting."""
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_heads(config: Config, width_key: str = "hidden_size", count_key: str = "num_attention_heads") -> Heads:
    """The attention heads, which share the hidden width equally."""
    width, count = config.integer(width_key, 768), config.integer(count_key, 12)
    if width % count:
        raise config.invalid(count_key, f"a divisor of {width_key}, {width}")
    if width // count > MAX_HEAD_SIZE:
        raise config.unsupported(count_key, f"heads would be {width // count} wide, and the limit is {MAX_HEAD_SIZE}")
    return Heads(count, count, width // count)


class BlockNames(NamedTuple):
    """What a family calls the layers of a block, after `prefix` with the block's number in it."""

    prefix: str
    qkv: tuple[str, ...]
    out: str
    attention_norm: str | None
    up: str
    down: str
    mlp_norm: str


@dataclass(frozen=True)
class BlockConfig:
    """The settings that all of a model's blocks share."""

    heads: Heads
    intermediate_size: int
    activation: str
    eps: float
    norm_first: bool = False
    gated: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    @classmethod
    def read(cls, config: Config) -> BlockConfig:
        """The settings under the names and defaults that BERT gave them."""
        return cls(
            read_heads(config),
            config.integer("intermediate_size", 3072),
            read_activation(config, "hidden_act"),
            config.number("layer_norm_eps", 1e-12),
        )

    @property
    def width(self) -> int:
        """The width of a hidden state."""
        return self.heads.count * self.heads.size


@dataclass(frozen=True)
class Builder:
    """Makes layers of `dtype` on `backend` from the tensors in `weights`."""

    config: Config
    weights: Weights
    backend: Backend
    dtype: str

    @property
    def float32(self) -> Builder:
        """The builder of layers that stay in float32."""
        return replace(self, dtype="float32")

    def upload(self, name: str, array: Array) -> Tensor:
        """`array`, which was computed from the tensor `name`."""
        return self.backend.upload(self.weights.convert(name, array, self.dtype), lasting=True)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor as it is stored."""
        return self.joined({name: shape})

    def joined(self, shapes: Mapping[str, Shape], *, transposed: bool = False) -> Tensor:
        """The rows of these tensors one after another, or their columns if `transposed`."""
        array = self.weights.join(shapes, self.dtype, transposed=transposed)
        tensor = self.backend.upload(array, lasting=True)
        release(array)
        return tensor

    def matrix(self, shapes: Mapping[str, Shape], *, transposed: bool = False, table: bool = False) -> Matrix:
        """As `joined`, for a decoder's matrices, which may be quantised. A `table` has a row for each token."""
        return self.joined(shapes, transposed=transposed)

    def needed_bytes(self) -> int:
        """The memory that loading the unread tensors will take."""
        return sum(array.size for array in self.weights.unread()) * NUMPY[self.dtype].itemsize

    def norm(self, name: str, width: int, eps: float, *, bias: bool = True) -> Norm:
        """A layer norm."""
        weight = self.tensor(f"{name}.weight", width)
        return Norm("layer", eps, weight, self.tensor(f"{name}.bias", width) if bias else None)

    def linear(self, name: str, rows: int, columns: int, activation: str | None, *, bias: bool = True) -> Projection:
        """A linear layer."""
        weight = self.tensor(f"{name}.weight", rows, columns)
        return Projection(weight, self.tensor(f"{name}.bias", rows) if bias else None, activation)

    def block(self, names: BlockNames, index: int, shape: BlockConfig) -> Block:
        """The block numbered `index`. A norm that comes first loses its weight and bias to the layer after it."""
        prefix, width, inner = names.prefix.format(index), shape.width, shape.intermediate_size

        def sublayer(layers: Sequence[str], rows: int, bias: bool, norm: str | None) -> tuple[Projection, Norm | None]:
            matrix = self._stack([f"{prefix}{layer}.weight" for layer in layers], rows, width)
            vector = self._stack([f"{prefix}{layer}.bias" for layer in layers], rows) if bias else None
            built = None
            if norm and shape.norm_first:
                matrix, vector = self._absorb(prefix + norm, shape.norm_bias, matrix, vector)
                built = Norm("layer", shape.eps)
            elif norm:
                built = self.norm(prefix + norm, width, shape.eps, bias=shape.norm_bias)
            weight = self.upload(f"{prefix}{layers[0]}.weight", matrix)
            return Projection(
                weight, None if vector is None else self.upload(f"{prefix}{layers[0]}.bias", vector)
            ), built

        qkv, attention_norm = sublayer(names.qkv, 3 * width, shape.qkv_bias, names.attention_norm)
        up, mlp_norm = sublayer([names.up], 2 * inner if shape.gated else inner, shape.mlp_bias, names.mlp_norm)
        return Block(
            shape.heads,
            qkv,
            self.linear(prefix + names.out, width, width, None, bias=shape.out_bias),
            attention_norm,
            replace(up, activation=shape.activation, gated=shape.gated),
            self.linear(prefix + names.down, width, inner, None, bias=shape.mlp_bias),
            mlp_norm,
        )

    def classifies(self) -> bool:
        """Whether the checkpoint's head labels whole inputs. A token classifier's tensors can look just the same."""
        suffixes = ("ForSequenceClassification", "ForImageClassification")
        return any(name.endswith(suffixes) for name in self.config.texts("architectures"))

    def head(self, classifier: str, width: int, dense: Projection | None = None, *, bias: bool = True) -> Head:
        """A head that ends in the layer `classifier`, with the config's labels."""
        names = self.config.section("id2label")
        count = len(names.values) or self.config.integer("num_labels", 2)
        layer = self.float32.linear(classifier, count, width, None, bias=bias)
        if not names.values:
            return Head(tuple(f"LABEL_{index}" for index in range(count)), layer, dense)
        labels = [names.values.get(str(index)) for index in range(count)]
        if not all(isinstance(label, str | int | float) for label in labels):
            raise self.config.invalid("id2label", f"an object that names each of the labels 0 to {count - 1}")
        return Head(tuple(map(str, labels)), layer, dense)

    def _stack(self, names: Sequence[str], rows: int, *columns: int) -> Array:
        """The tensors' rows, `rows` in all, in float32."""
        parts = [self.weights.take(name, (rows // len(names), *columns)) for name in names]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _absorb(self, norm: str, has_bias: bool, matrix: Array, bias: Array | None) -> tuple[Array, Array | None]:
        """`(x * g + b) @ W.T + c` is `x @ (W * g).T + (W @ b + c)`."""
        if has_bias:
            shift = matrix @ self.weights.take(f"{norm}.bias", matrix.shape[1:])
            bias = shift if bias is None else shift + bias
        return matrix * self.weights.take(f"{norm}.weight", matrix.shape[1:]), bias
