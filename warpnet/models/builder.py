"""Turns a checkpoint's tensors into layers on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from warpnet.checkpoint import Config, Weights
from warpnet.core.backend import Ranks
from warpnet.core.dtypes import Array
from warpnet.core.operands import Angles, Matrix, Norm, Quantized, RotaryTable
from warpnet.core.tensor import Shape, Tensor
from warpnet.models.layers import Head, Projection
from warpnet.models.layers.rope import Rope
from warpnet.models.sources import Wanted, WeightSource, is_wide


@dataclass(frozen=True)
class Builder:
    """Makes layers of `dtype` from the tensors that `source` gives."""

    config: Config
    source: WeightSource
    dtype: str
    ranks: Ranks | None = None
    """Those among which the network will then be split."""
    defers: bool = False
    """Whether `matrix` gives a stand-in, whose memory is the function that reads it."""

    @property
    def weights(self) -> Weights:
        """The checkpoint's tensors on the host, for those that a family has to rework."""
        return self.source.weights

    @property
    def float32(self) -> Builder:
        """The builder of layers that stay in float32."""
        return replace(self, dtype="float32")

    def upload(self, name: str, array: Array) -> Tensor:
        """`array`, which was computed from the tensor `name`."""
        return self.source.upload(self.weights.convert(name, array, self.dtype))

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor as it is stored."""
        return self.source.tensor(Wanted({name: shape}, self.dtype))

    def matrix(self, parts: Mapping[str, Shape], *, transposed: bool = False, table: bool = False) -> Matrix:
        """A matrix that may be quantised; see `Wanted`."""
        wanted = Wanted(parts, self.dtype, transposed, table)
        if self.defers:
            return Tensor(wanted.shape, self.dtype, self.source.backend, partial(self._read, wanted))
        return self._read(wanted)

    def _read(self, wanted: Wanted) -> Matrix:
        matrix = self.source.matrix(wanted)
        self.source.settle(matrix)
        if not (isinstance(matrix, Quantized) and is_wide(matrix.shape)):
            return matrix
        # A few channels of a last hidden state can be hundreds of times the others, as GPT-2's are.
        return replace(matrix, input_bits=16 if wanted.table else 8)

    def rotary_table(self, rope: Rope) -> RotaryTable:
        """The table in float32, or its `Angles` on a device that computes the rows."""
        if not self.source.backend.traits.computes_angles:
            return self.source.upload(rope.table())
        return Angles(self.source.upload(rope.speeds), rope.rows, rope.short_tokens, rope.gain)

    def layer_norm(self, name: str, width: int, eps: float, *, bias: bool = True) -> Norm:
        """A layer norm."""
        weight = self.tensor(f"{name}.weight", width)
        return Norm("layer", eps, weight, self.tensor(f"{name}.bias", width) if bias else None)

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0) -> Norm:
        """An RMS norm that multiplies by its stored weight plus `offset`."""
        name = f"{name}.weight"
        if not offset:
            return Norm("rms", eps, self.tensor(name, width))
        return Norm("rms", eps, self.upload(name, self.float32.tensor(name, width).numpy() + offset))

    def linear(
        self, layers: Mapping[str, int], columns: int, *, bias: bool, activation: str | None = None, gated: bool = False
    ) -> Projection:
        """One projection that does the work of several stored layers, which are given with their rows."""
        weight = self.matrix({f"{name}.weight": (rows, columns) for name, rows in layers.items()})
        biases = Wanted({f"{name}.bias": (rows,) for name, rows in layers.items()}, self.dtype)
        return Projection(weight, self.source.tensor(biases) if bias else None, activation, gated)

    def linear_after_norm(
        self, norm: str, layers: Mapping[str, int], columns: int, *, bias: bool, norm_bias: bool, gain: float = 1.0
    ) -> Projection:
        """As `linear`, with the weight and bias of the layer norm before it multiplied in, so the norm needs none.

        `(x * g + b) @ W.T + c` is `x @ (W * g).T + (W @ b + c)`. `gain` multiplies the result.
        """
        take, first = self.weights.take, next(iter(layers))
        matrix = _stack([take(f"{name}.weight", (rows, columns)) for name, rows in layers.items()])
        vector = _stack([take(f"{name}.bias", (rows,)) for name, rows in layers.items()]) if bias else None
        if norm_bias:
            shift = matrix @ take(f"{norm}.bias", (columns,))
            vector = shift if vector is None else shift + vector
        weight = self.source.reworked(
            self.upload(f"{first}.weight", matrix * (gain * take(f"{norm}.weight", (columns,))))
        )
        return Projection(weight, None if vector is None else self.upload(f"{first}.bias", gain * vector))

    def scaled_linear(
        self, name: str, rows: int, columns: int, gain: Array | float = 1.0, input_gain: float = 1.0
    ) -> Projection:
        """A layer with a bias, whose results are multiplied by `gain`, and whose input is by `input_gain`."""
        if isinstance(gain, float) and gain == input_gain == 1:
            return self.linear({name: rows}, columns, bias=True)
        weight, bias = self.weights.take(f"{name}.weight", (rows, columns)), self.weights.take(f"{name}.bias", (rows,))
        weight = (weight.T * (gain * input_gain)).T
        return Projection(self.upload(f"{name}.weight", weight), self.upload(f"{name}.bias", bias * gain))

    def classifies(self) -> bool:
        """Whether the checkpoint's head labels whole inputs. A token classifier's tensors can look just the same."""
        suffixes = ("ForSequenceClassification", "ForImageClassification")
        return any(name.endswith(suffixes) for name in self.config.texts("architectures"))

    def dense(self, name: str, rows: int, columns: int, activation: str | None, *, bias: bool = True) -> Projection:
        """A layer of a head, in float32 and never quantised."""
        weight = self.float32.tensor(f"{name}.weight", rows, columns)
        return Projection(weight, self.float32.tensor(f"{name}.bias", rows) if bias else None, activation)

    def head(self, classifier: str, width: int, dense: Projection | None = None, *, bias: bool = True) -> Head:
        """A head that ends in the layer `classifier`, with the config's labels."""
        names = self.config.section("id2label")
        count = len(names.values) or self.config.integer("num_labels", 2)
        layer = self.dense(classifier, count, width, None, bias=bias)
        if not names.values:
            return Head(tuple(f"LABEL_{index}" for index in range(count)), layer, dense)
        labels = [names.values.get(str(index)) for index in range(count)]
        if not all(isinstance(label, str | int | float) for label in labels):
            raise self.config.invalid("id2label", f"an object that names each of the labels 0 to {count - 1}")
        return Head(tuple(map(str, labels)), layer, dense)


def _stack(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
