"""The base class of layers: it finds, loads and moves their parameters."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from warpnet.backends import get_backend
from warpnet.checkpoint import load_safetensors
from warpnet.convert import tensor
from warpnet.core import dtypes
from warpnet.core.tensor import Tensor
from warpnet.errors import CheckpointError, InputError, InputTypeError, NumericError, UnsupportedError
from warpnet.graph import Watched

_Self = TypeVar("_Self", bound="Module")


class Unnamed(list[Any]):
    """A list whose attribute's name is left out of its parameters' names."""


class Module(Watched):
    """Subclass it, keep tensors and other modules in attributes, and define `forward`.

    Every tensor in an attribute is a parameter, also inside lists, tuples and dicts, and is named by its path, such
    as `blocks.0.weight`. One tensor under several names is tied, and stays so.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise UnsupportedError(f"{type(self).__name__} cannot be called until it defines forward()")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def state_dict(self) -> dict[str, Tensor]:
        """Each parameter under its name, ready for `warpnet.save_safetensors`."""
        found: dict[str, Tensor] = {}

        def note(name: str, parameter: Tensor) -> Tensor:
            if found.setdefault(name, parameter) is not parameter:
                raise InputError(f"{type(self).__name__} has two parameters named {name}; rename one")
            return parameter

        _visit(self, note)
        return found

    def load_weights(
        self: _Self, source: str | os.PathLike[str] | Mapping[str, Any], *, prefix: str = "", strict: bool = True
    ) -> _Self:
        """Replace the parameters with those in a safetensors file, or in a mapping of names to tensors or arrays.

        Each keeps its dtype and device. Only names that start with `prefix` are read. Missing and unexpected names
        are errors if `strict`, and are passed over otherwise. After an error nothing has changed.
        """
        if not isinstance(source, Mapping | str | os.PathLike):
            raise InputTypeError(f"load_weights: expected a path or a mapping of names, got {type(source).__name__}")
        origin = "the mapping" if isinstance(source, Mapping) else os.fspath(source)
        weights = source if isinstance(source, Mapping) else load_safetensors(source)
        parameters = {prefix + name: parameter for name, parameter in self.state_dict().items()}
        names = [name for name in parameters if name in weights]
        covered = {parameters[name] for name in names}
        missing = [name for name, parameter in parameters.items() if parameter not in covered]
        missing = [name for name in missing if not name.endswith("num_batches_tracked")]  # which only training reads
        unexpected = [name for name in map(str, weights) if name.startswith(prefix) and name not in parameters]
        if (missing or unexpected) and (strict or not names):
            raise CheckpointError(
                f"{origin} does not fit this {type(self).__name__}: missing {_listed(missing)}; unexpected "
                f"{_listed(unexpected)}. Check the layers, or pass prefix= or strict=False to load a part"
            )
        loaded: dict[Tensor, Tensor] = {}
        for name in names:
            parameter = parameters[name]
            value = _fitted(f"{name} in {origin}", weights[name], parameter)
            first = loaded.setdefault(parameter, value)
            if first is not value and first.numpy().tobytes() != value.numpy().tobytes():
                tied = _listed([other for other in names if parameters[other] is parameter])
                raise CheckpointError(f"{tied} differ in {origin} but are one tensor in the module; give each its own")
        return self._replace(loaded)

    def load_state_dict(self: _Self, state_dict: Mapping[str, Any], strict: bool = True) -> _Self:
        """`load_weights`, under PyTorch's name."""
        return self.load_weights(state_dict, strict=strict)

    def to(self: _Self, device: str | None = None, dtype: object = None) -> _Self:
        """Move the parameters to `device` and the floating-point ones to `dtype`, all or none; returns the module."""
        device = None if device is None else get_backend(device).name
        wanted = None if dtype is None else dtypes.resolve(dtype, dtypes.FLOATS)
        names = {parameter: name for name, parameter in self.state_dict().items()}
        return self._replace(
            {old: _moved(name, old, device, None if old.dtype == "int32" else wanted) for old, name in names.items()}
        )

    def eval(self: _Self) -> _Self:
        """The module itself, for code written for PyTorch: there is no training mode."""
        return self

    def __repr__(self) -> str:
        parameters = set(self.state_dict().values())
        kinds = "".join(sorted({f", {parameter.dtype} on {parameter.device}" for parameter in parameters}))
        return f"{type(self).__name__}({sum(parameter.size for parameter in parameters):,} parameters{kinds})"

    def _replace(self: _Self, replacements: dict[Tensor, Tensor]) -> _Self:
        _visit(self, lambda _, parameter: replacements.get(parameter, parameter))
        return self


def _visit(value: Any, change: Callable[[str, Tensor], Tensor], name: str = "", above: tuple[int, ...] = ()) -> Any:
    """`value` with `change(name, tensor)` in each tensor's place. Only a tuple is rebuilt; the rest is edited."""
    if isinstance(value, Tensor):
        return change(name, value)
    if id(value) in above:  # a module may refer back to its parent
        return value
    above = (*above, id(value))
    if isinstance(value, Module):
        _visit(vars(value), change, name, above)
    elif isinstance(value, tuple):
        items = _visit(list(value), change, name, above)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    elif isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            path = name if isinstance(item, Unnamed) else f"{name}.{key}".removeprefix(".")
            if (new := _visit(item, change, path, above)) is not item:
                value[key] = new
    return value


def _listed(names: list[str], most: int = 6) -> str:
    return (", ".join(names[:most]) or "nothing") + (f" and {len(names) - most} more" if len(names) > most else "")


def _fitted(label: str, value: Any, parameter: Tensor) -> Tensor:
    try:
        new = tensor(value, device="cpu")
    except InputError as error:
        raise CheckpointError(f"{label} cannot be read: {error}") from error
    if new.shape != parameter.shape:
        raise CheckpointError(f"{label} has shape {new.shape}, but the layer needs {parameter.shape}; check its sizes")
    if (new.dtype == "int32") != (parameter.dtype == "int32"):
        raise CheckpointError(f"{label} holds {new.dtype} values, but the layer needs {parameter.dtype}")
    return _moved(label, new, parameter.device, parameter.dtype)


def _moved(label: str, old: Tensor, device: str | None, dtype: str | None) -> Tensor:
    if dtype == "float16" and old.dtype != dtype:
        values = old.numpy()
        if (np.isinf(dtypes.convert(values, dtype)) & np.isfinite(values)).any():
            raise NumericError(f"{label} has values beyond float16's 65504; use bfloat16 or float32")
    return old.to(device, dtype)
