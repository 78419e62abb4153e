"""Lists of layers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from warpnet.core.tensor import Tensor
from warpnet.core.windows import with_channels_last
from warpnet.errors import InputTypeError
from warpnet.nn.activations import Activation, Identity
from warpnet.nn.convolution import BatchNorm2d, Conv1d, Conv2d, Pool2d
from warpnet.nn.layers import Linear
from warpnet.nn.module import Module, Unnamed

Layer = Callable[..., Any]
_Self = TypeVar("_Self", bound="_Layers")


def _runs(layer: object, kind: type[Module]) -> bool:
    """Whether `layer` computes what `kind` does, which a subclass may not."""
    return isinstance(layer, kind) and getattr(layer.forward, "__func__", None) is kind.forward


class _Layers(Module):
    """Layers whose parameters are named by position: `0.weight`, `0.bias`, `2.weight`."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = Unnamed()
        self.extend(layers)

    def append(self: _Self, layer: Layer) -> _Self:
        """Add a layer at the end."""
        if not callable(layer) or isinstance(layer, type):
            raise InputTypeError(
                f"{type(self).__name__}: layer {len(self)} must be a module or a function, got {layer!r}"
            )
        self._layers.append(layer)
        return self

    def extend(self: _Self, layers: Iterable[Layer]) -> _Self:
        """Add each of `layers` at the end."""
        for layer in list(layers):
            self.append(layer)
        return self

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def __setitem__(self, index: int, layer: Layer) -> None:
        self._layers[index] = layer

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self))})"


class ModuleList(_Layers):
    """A list of modules, for a `forward` of your own to call."""

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        if not isinstance(modules, Iterable | None):
            raise InputTypeError(f"ModuleList: expected a list of modules, got {type(modules).__name__}")
        super().__init__(() if modules is None else modules)

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(self._layers[index]) if isinstance(index, slice) else self._layers[index]


class Sequential(_Layers):
    """Feeds each layer's result to the next. A layer is a module or any function of one argument.

    A `Linear` or a convolution runs as one op with the activation after it, and a `Conv2d` with a batch norm between
    the two. Images keep their channels last from one `Conv2d` to the next, through any pooling.
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__(layers)

    def forward(self, x: Any) -> Any:
        """The last layer's result."""
        waiting: list[Any] = self._layers[::-1]
        while waiting:
            if _runs(waiting[-1], Conv2d) and isinstance(x, Tensor) and x.ndim == 4:
                x = with_channels_last("conv2d", x, 2, lambda images: _slide(images, waiting))
                continue
            layer = waiting.pop()
            activation = _take_activation(waiting) if _runs(layer, Linear) or _runs(layer, Conv1d) else None
            x = layer(x, activation=activation) if activation else layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]


def _take_activation(waiting: list[Any]) -> str | None:
    return waiting.pop().name if waiting and _runs(waiting[-1], Activation) else None


def _slide(images: Tensor, waiting: list[Any]) -> Tensor:
    """Run the next layers for as long as they can take images with their channels last."""
    while waiting and any(_runs(waiting[-1], kind) for kind in (Conv2d, Pool2d, Activation, Identity)):
        layer = waiting.pop()
        if isinstance(layer, Conv2d):
            folds = waiting and _runs(waiting[-1], BatchNorm2d) and waiting[-1].num_features == layer.weight.shape[0]
            images = layer._slide(images, waiting.pop() if folds else None, _take_activation(waiting))
        else:
            images = layer._slide(images) if isinstance(layer, Pool2d) else layer(images)
    return images
