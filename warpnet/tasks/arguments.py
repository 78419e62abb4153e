"""Checks of the keyword arguments of a model's methods."""

import numbers

import numpy as np

from warpnet.errors import InputError, InputTypeError


def count(name: str, value: object, most: int | None = None, *, least: int = 1) -> int:
    """`value`, if it is an integer from `least` to `most`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise InputTypeError(f"{name} must be an integer, got {value!r:.60}")
    if int(value) < least or (most is not None and int(value) > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}, got {value}")
    return int(value)


def flag(name: str, value: object) -> bool:
    """`value`, if it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)
