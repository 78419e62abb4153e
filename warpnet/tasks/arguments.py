"""Checks of the keyword arguments of a model's methods."""

import numbers

import numpy as np

from warpnet.errors import InputError, InputTypeError


def count(name: str, value: object, most: int | None = None) -> int:
    """`value`, if it is an integer from 1 to `most`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise InputTypeError(f"{name} must be an integer, got {value!r:.60}")
    if int(value) < 1 or (most is not None and int(value) > most):
        raise InputError(f"{name} must be {'at least 1' if most is None else f'from 1 to {most}'}, got {value}")
    return int(value)


def flag(name: str, value: object) -> bool:
    """`value`, if it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)
