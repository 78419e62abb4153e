"""A request's JSON object, read field by field."""

from collections.abc import Collection, Mapping
from typing import Any

import orjson

from warpnet.serve.errors import ApiError, invalid


def shown(value: object) -> str:
    """The start of a value, for a message."""
    try:
        text = orjson.dumps(value)[:240].decode(errors="ignore")
    except orjson.JSONEncodeError:
        return "a deeply nested value"
    return text if len(text) <= 60 else f"{text[:60]}..."


class Body:
    """A field that is null counts as absent. Each getter refuses a value of the wrong kind, and converts none."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", nbytes: int = 0) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._prefix, self.nbytes = prefix, nbytes

    @classmethod
    def parse(cls, data: bytes) -> "Body":
        """The parser refuses NaN, invalid UTF-8 and lone surrogates."""
        try:
            values = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            raise ApiError(400, "invalid_json", f"the body is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ApiError(400, "invalid_json", f"the body must be a JSON object, got {shown(values)}")
        return cls(values, nbytes=len(data))

    def allow(self, names: Collection[str], neutral: Mapping[str, Collection[object]] | None = None) -> None:
        """Refuse every field but `names`, and those in `neutral` at a value that asks for nothing."""
        for key, value in self.values.items():
            if key in names:
                continue
            path = f"{self._prefix}{key:.60}"
            if not neutral or key not in neutral:
                message = f"{path} is not supported; the fields here are {', '.join(names)}"
                raise ApiError(400, "unsupported", message, path)
            if value not in neutral[key]:
                raise ApiError(400, "unsupported", f"{path}={shown(value)} is not supported; leave it out", path)

    def wrong(self, key: str, expected: str) -> ApiError:
        """The error for a field that is not `expected`."""
        path = self._prefix + key
        got = f"got {shown(self.values[key])}" if key in self.values else "and is missing"
        return invalid(path, f"{path} must be {expected}, {got}")

    def text(self, key: str, default: str | None = None) -> str:
        """A string, which is required unless there is a `default`."""
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        """One of `choices`."""
        value = self.values.get(key, default)
        if value not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}")
        return str(value)

    def flag(self, key: str, default: bool = False) -> bool:
        """True or false."""
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def count(self, key: str, most: int | None = None) -> int | None:
        """An integer from 1 to `most`, if there is one."""
        value: int | None = self.values.get(key)
        if value is not None and (type(value) is not int or not 1 <= value <= (most or value)):
            raise self.wrong(key, f"an integer from 1 to {most}" if most else "an integer of at least 1")
        return value

    def section(self, key: str) -> "Body":
        """An object, which may be absent."""
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Body(value, f"{self._prefix}{key}.")

    def items(self, key: str, most: int, expected: str) -> list[Any]:
        """A list of 1 to `most` things."""
        value = self.values.get(key)
        if not isinstance(value, list) or not value:
            raise self.wrong(key, expected)
        if len(value) > most:
            message = f"{key} has {len(value):,} items and this server takes {most:,}; send several requests"
            raise ApiError(400, "too_many_inputs", message, key)
        return value

    def inputs(self, key: str, most: int, *, pairs: bool = False) -> list[Any]:
        """Texts or lists of token ids, of which one may stand alone. With `pairs`, a text may be a tuple of two."""
        value = self.values.get(key)
        alone = isinstance(value, str) or (pairs and isinstance(value, dict)) or _starts_with_id(value)
        items = [value] if alone else self.items(key, most, "a string, token ids, or a list of either")
        if _starts_with_id(items[0]):
            for index, item in enumerate(items):
                if not isinstance(item, list) or set(map(type, item)) != {int}:
                    raise invalid(key, f"input {index} is {shown(item)}, not a list of integer token ids")
            return items
        texts = list(map(_as_pair, items)) if pairs else items
        for index, text in enumerate(texts):
            if not isinstance(text, str | tuple):
                raise invalid(key, f"input {index} is {shown(text)}, not a string{' or a pair of them' * pairs}")
            if not text:
                raise invalid(key, f"input {index} is an empty string; leave it out")
        return texts


def _starts_with_id(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def _as_pair(item: Any) -> Any:
    pair = (
        [item["text"], item["text_pair"]] if isinstance(item, dict) and item.keys() == {"text", "text_pair"} else item
    )
    return tuple(pair) if isinstance(pair, list) and list(map(type, pair)) == [str, str] else item
