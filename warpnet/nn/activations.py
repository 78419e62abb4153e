"""Layers without parameters."""

from warpnet import ops
from warpnet.core import checks, dtypes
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


class _InPlace(Activation):
    def __init__(self, inplace: bool = False) -> None:
        """`inplace` is for code written for PyTorch: no op writes to its input."""


class ReLU(_InPlace):
    """`max(x, 0)`."""

    name = "relu"


class SiLU(_InPlace):
    """`x * sigmoid(x)`."""

    name = "silu"


class Tanh(Activation):
    """The hyperbolic tangent."""

    name = "tanh"


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Tensor) -> Tensor:
        """The sigmoid of each element."""
        return ops.sigmoid(x)


class Softmax(Module):
    """Softmax over the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        """Each row's softmax."""
        return ops.softmax(x, self.dim)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        """The same memory with fewer axes."""
        return checks.tensor("Flatten", "x", x, dtypes.PUBLIC).flatten(self.start_dim, self.end_dim)


class Identity(Module):
    """Gives its input back. It takes and ignores any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        """`x` itself."""
        return x


class Dropout(Identity):
    """Gives its input back, as PyTorch's does outside training."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = p
