"""Layers run one after another."""

from collections.abc import Callable, Iterator
from typing import Any

from warpnet.errors import InputTypeError
from warpnet.nn.activations import Activation
from warpnet.nn.layers import Linear
from warpnet.nn.module import Module, Unnamed

Layer = Callable[..., Any]


def _runs(layer: object, kind: type[Module]) -> bool:
    """Whether `layer` computes what `kind` does, which a subclass may not."""
    return isinstance(layer, kind) and getattr(layer.forward, "__func__", None) is kind.forward


class Sequential(Module):
    """Feeds each layer's result to the next. Parameters are named by position: `0.weight`, `0.bias`, `2.weight`.

    A layer is a module or any function of one argument. A `Linear` and the activation after it run as one op.
    """

    def __init__(self, *layers: Layer) -> None:
        for index, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise InputTypeError(f"Sequential: layer {index} must be a module or a function, got {layer!r}")
        self._layers = Unnamed(layers)

    def forward(self, x: Any) -> Any:
        """The last layer's result."""
        waiting: list[Any] = self._layers[::-1]
        while waiting:
            layer = waiting.pop()
            fuses = waiting and _runs(layer, Linear) and _runs(waiting[-1], Activation)
            x = layer(x, activation=waiting.pop().name) if fuses else layer(x)
        return x

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def __setitem__(self, index: int, layer: Layer) -> None:
        self._layers[index] = layer

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self))})"
