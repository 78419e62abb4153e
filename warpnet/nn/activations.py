"""Layers without parameters."""

from warpnet import ops
from warpnet.core import checks
from warpnet.core.ops import Map
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError
from warpnet.nn.module import Module


class Activation(Module):
    """An activation that a `Linear` can apply itself, under `name`."""

    name: str

    def forward(self, x: Tensor) -> Tensor:
        """The activation of each element."""
        return Map(x, activation=self.name).run()


class GELU(Activation):
    """The exact GELU, or with `approximate="tanh"` the form that GPT-2 uses."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise InputError(f"GELU: approximate must be 'none' or 'tanh', got {approximate!r}")
        self.name = "gelu" if approximate == "none" else "gelu_tanh"


class ReLU(Activation):
    """`max(x, 0)`."""

    name = "relu"


class SiLU(Activation):
    """`x * sigmoid(x)`."""

    name = "silu"


class Tanh(Activation):
    """The hyperbolic tangent."""

    name = "tanh"


class Softmax(Module):
    """Softmax over the last axis, which `dim` must name."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        """Each row's softmax."""
        if self.dim not in (-1, checks.tensor("Softmax", "x", x).ndim - 1):
            raise InputError(f"Softmax: dim {self.dim} is not the last axis of shape {x.shape}, the only one supported")
        return ops.softmax(x)
