"""Typed access to a JSON object of settings."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from warpnet.checkpoint.files import read_json
from warpnet.errors import CheckpointError, UnsupportedError


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 <= value <= 1e30


class Config:
    """Settings whose errors name the file and key.

    A null counts as absent, and a key without a default is required. `values` is the JSON object itself.
    """

    def __init__(self, values: object, source: str, prefix: str = "") -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{source} must hold a JSON object, not {values!r:.60}")
        self.values: dict[str, Any] = values
        self.source = source
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path) -> Config:
        """The settings in a JSON file."""
        return cls(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int | None = None) -> int:
        """A whole number within bounds."""
        value = self._get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not minimum <= value <= (sys.float_info.max if maximum is None else maximum):
            bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
            raise self.invalid(key, f"an integer {bounds}")
        return value

    def number(self, key: str, default: float | None = None, *, minimum: float = 0) -> float:
        """A finite number, at least `minimum`."""
        value = self._get(key, default)
        if type(value) not in (int, float) or not minimum <= value <= sys.float_info.max:
            raise self.invalid(key, f"a finite number of at least {minimum}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        """A number above zero that float32 can hold."""
        value = self._get(key, default)
        if not _is_positive(value):
            raise self.invalid(key, "a positive number within float32's range")
        return float(value)

    def positives(self, key: str, count: int) -> list[float]:
        """A list of `count` such numbers."""
        value = self._get(key, None)
        if not isinstance(value, list) or len(value) != count or not all(map(_is_positive, value)):
            raise self.invalid(key, f"a list of {count} positive numbers")
        return [float(item) for item in value]

    def flag(self, key: str, default: bool | None = None) -> bool:
        """True or false."""
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        """A string."""
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        """A list of strings, empty if absent."""
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(key, "a list of strings")
        return value

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        """One of the strings that WarpNet implements."""
        value = self.text(key, default)
        if value not in supported:
            raise self.unsupported(key, f"it supports {', '.join(supported)}")
        return value

    def section(self, key: str) -> Config:
        """A nested object, empty if absent."""
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "a JSON object")
        return Config(value, self.source, f"{self._prefix}{key}.")

    def refuse(self, advice: str, *keys: str) -> None:
        """Raise if any of these settings, which WarpNet does not implement, is in use."""
        for key in keys:
            if self.values.get(key):
                raise self.unsupported(key, advice)

    def overridden(self, values: Mapping[str, Any]) -> Config:
        """The same settings, with these in their place."""
        return Config({**self.values, **values}, self.source, self._prefix)

    def alias(self, common: str, own: str) -> str:
        """The key to read where transformers lets the name that other families use override a family's own."""
        return common if common in self else own

    def invalid(self, key: str, expected: str) -> CheckpointError:
        """The error for a value that no model could have."""
        return CheckpointError(f"{self._describe(key)}, but it must be {expected}")

    def unsupported(self, key: str, advice: str) -> UnsupportedError:
        """The error for a valid value that WarpNet does not implement."""
        return UnsupportedError(f"{self._describe(key)}, which WarpNet does not support; {advice}")

    def _describe(self, key: str) -> str:
        found = f"{self.values[key]!r:.100}" if key in self else "not set"
        return f"{self.source}: {self._prefix + key!r} is {found}"

    def _get(self, key: str, default: object) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            raise CheckpointError(f"{self.source}: the required key {self._prefix + key!r} is missing")
        return default
