"""Rewrites or refuses the parts of a JSON schema that llguidance would enforce only nearly."""

import json
import math
from collections.abc import Iterator
from typing import Any

from warpnet.errors import InputError
from warpnet.tasks.structured.options import Json

_EXACT = 2**53  # llguidance holds numbers as floats, which skip integers beyond this
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_BELOW_ZERO = -1e-15
_ASK_FOR_NOTHING = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS = {
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "format", "pattern", "multipleOf"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties"),
    *("items", "prefixItems", "unevaluatedItems", "contains", "uniqueItems", "minItems", "maxItems"),
    *("minLength", "maxLength", *_INWARD),
}
_ANNOTATIONS = ("title", "description", "default", "examples", "$schema", "$id", "$comment")

# llguidance's dates include the year 0000, and 29 February in every year.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURFOLD = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[^2]|1|02-([01]|2[0-8]))|(..{_FOURFOLD}|{_FOURFOLD}00)-02-29)"


def require_keywords(schema: Json) -> None:
    """Unknown keys mean nothing, so a dict of fields, or a wrapper around a schema, would allow any JSON."""
    unknown = [key for key in schema if key not in _ANNOTATIONS]
    if unknown and _KEYWORDS.isdisjoint(schema):
        raise InputError(
            f"a schema has {unknown[0]!r:.60} but no keyword such as 'type', so it would allow any JSON; "
            "pass the schema itself, with an object's fields under 'properties'"
        )


def enforceable(schema: Json) -> Json:
    """A copy that lets no reply through which `schema` would reject."""
    copy: Json = json.loads(json.dumps(schema))
    for part in list(_subschemas(copy)):
        _refuse_inexact(part)
        _narrow_bounds(part)
        for keyword, value in _ASK_FOR_NOTHING.items():
            if part.get(keyword) == value:
                del part[keyword]
        if part.get("format") in ("date", "date-time") and isinstance(part.setdefault("allOf", []), list):
            part["allOf"].append({"pattern": _REAL_DATE})
    return copy


def _subschemas(schema: Json) -> Iterator[Json]:
    """Those under unknown keywords too, since a `$ref` may lead there."""
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            for keyword, value in part.items():
                if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    pending += value.values()
                elif keyword not in _HOLD_VALUES:
                    pending.append(value)


def _refuse_inexact(part: Json) -> None:
    for keyword in ("const", "enum"):
        pending = [part.get(keyword)]
        while pending:
            value = pending.pop()
            if isinstance(value, list | dict):
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, int) and abs(value) > _EXACT:
                raise InputError(
                    f"a schema's {keyword} is not supported with an integer beyond 2**53; make it a string"
                )
    least, required = part.get("minProperties"), part.get("required", [])
    if isinstance(least, int) and isinstance(required, list) and least > len(required) + 1:
        raise InputError(
            "a schema's minProperties is not supported past one more than its required keys, since a key could repeat"
        )


def _narrow_bounds(part: Json) -> None:
    for keyword, inward in _INWARD.items():
        if isinstance(bound := part.get(keyword), int) and _EXACT < abs(bound) <= 2**64:
            part[keyword] = int(math.nextafter(bound, inward))
    if type(bound := part.get("exclusiveMaximum")) in (int, float) and bound == 0:  # which would let "-0" through
        part["exclusiveMaximum"] = _BELOW_ZERO
