"""Ops that treat each element alone."""

import numbers
from dataclasses import dataclass

from warpnet.core import checks, dtypes
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, row_bytes, whole_bytes
from warpnet.core.tensor import Tensor
from warpnet.errors import InputTypeError

FUNCTIONS = ("sigmoid", "exp", "log", "sqrt")
"""What `Map` can apply besides the activations, which other ops can fuse."""


@dataclass(frozen=True)
class Map(Op):
    """`activation(x <combine> other)` element by element, in `dtype`; if `reflected`, `other` comes first.

    `combine` is "add", "subtract", "multiply", "divide" or "power".
    """

    x: Tensor
    combine: str | None = None
    other: Tensor | float | None = None
    activation: str | None = None
    dtype: str | None = None
    reflected: bool = False

    def check(self) -> list[Spec]:
        op = self.activation or self.combine or "to"
        needs_floats = self.activation or self.combine in ("divide", "power")
        x = checks.tensor(op, "x", self.x, dtypes.FLOATS if needs_floats else dtypes.PUBLIC)
        if self.activation not in FUNCTIONS:
            checks.activation(op, self.activation)
        shape = x.shape
        if isinstance(self.other, numbers.Real):
            if x.dtype == "int32" and not (
                isinstance(self.other, numbers.Integral) and -(2**31) <= int(self.other) < 2**31
            ):
                raise InputTypeError(f"{op}: {self.other!r} is not an int32 like the tensor; use .to(dtype=...) first")
        elif self.combine:
            other = checks.tensor(op, "the second operand", self.other, (x.dtype,))
            shape = checks.broadcast(op, shape, other.shape)
        return [Spec(shape, self.dtype or x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        other = self.other if isinstance(self.other, Tensor) and self.other.shape == meter.results[0].shape else None
        name = fused_name(self.combine, self.activation) or "convert"
        flops_each = bool(self.combine) + bool(self.activation)
        return meter.elementwise(name, flops_each, meter.moved(self.reads(), self.x, other))


@dataclass(frozen=True)
class Rope(Op):
    """Turns element `i` of each half of a head of `x`, `[T, heads, size]`, by `positions[t] * frequencies[i]` radians.

    `Rotary` reads its angles from a table, which a model's limit on positions bounds; this takes any int32.
    """

    x: Tensor
    positions: Tensor
    frequencies: Tensor

    def check(self) -> list[Spec]:
        x = checks.tensor("rope", "x", self.x, min_ndim=3)
        checks.optional("rope", "positions", self.positions, "int32", x.shape[:1])
        checks.optional("rope", "frequencies", self.frequencies, "float32", (x.shape[2] // 2,))
        return [Spec(x.shape, x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("rope", 3, meter.moved(self.reads(), self.x, self.positions))


@dataclass(frozen=True)
class Patches(Op):
    """Images `[S, height, width, channels]` cut into square patches, one row each, as `pixel * scale + offset`.

    Each image's rows start with a row of zeros for its class token. A row is ordered by y, x and channel, so a
    `Linear` over it is the patch convolution. `scale` and `offset` are float32 `[channels]`.
    """

    pixels: Tensor
    size: int
    scale: Tensor
    offset: Tensor
    dtype: str

    def check(self) -> list[Spec]:
        pixels = checks.tensor("patches", "pixels", self.pixels, ("uint8", "float32"), min_ndim=4)
        images, height, width, channels = pixels.shape
        checks.optional("patches", "scale", self.scale, "float32", (channels,))
        checks.optional("patches", "offset", self.offset, "float32", (channels,))
        rows = 1 + (height // self.size) * (width // self.size)
        return [Spec((images * rows, self.size * self.size * channels), self.dtype)]

    def cost(self, meter: Meter) -> Cost:
        images = len(meter.live.lengths) if meter.live else self.pixels.shape[0]
        read = images * row_bytes(self.pixels) + whole_bytes([self.scale, self.offset])
        return meter.elementwise("patches", 2, read + meter.live_bytes(*meter.results))
