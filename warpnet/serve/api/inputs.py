"""The field types that hold a request's inputs. Their validators' context is the request's `Call`."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    with_config,
)
from typing_extensions import TypedDict

from warpnet.serve.errors import ApiError, invalid
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.schema import Items, MustBe


@with_config(ConfigDict(extra="forbid"))
class NamedPair(TypedDict):
    """Two texts that a model reads together."""

    text: str
    text_pair: str


_Filled = Annotated[str, Field(min_length=1)]
_Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Pair = (
    Annotated[list[str], Field(min_length=2, max_length=2, fail_fast=True), AfterValidator(tuple)]
    | Annotated[NamedPair, AfterValidator(lambda pair: (pair["text"], pair["text_pair"]))]
)


class _ListOf:
    """Checks each item of a list, and names the first bad one."""

    def __init__(self, item_type: Any, expected: str) -> None:
        self._adapter = TypeAdapter[list[Any]](Annotated[list[item_type], Field(fail_fast=True)])
        self._items = Items("input", expected)

    def check(self, field: str, items: list[Any]) -> list[Any]:
        try:
            return self._adapter.validate_python(items, strict=True)
        except ValidationError as failure:
            index = int(failure.errors(include_url=False, include_input=False)[0]["loc"][0])
        if items[index] == "" and self is not _ID_LISTS:
            raise invalid(field, f"input {index} is an empty string; leave it out")
        raise self._items.error(field, index, items[index])


_ID_LISTS = _ListOf(_Ids, "a list of integer token ids")
_TEXTS = _ListOf(_Filled, "a string")
_TEXTS_OR_PAIRS = _ListOf(_Filled | _Pair, "a string or a pair of them")


def _max_inputs(call: Call) -> int:
    return call.state.settings.max_inputs


def max_prompts(call: Call) -> int:
    """The most replies that one request may ask for."""
    return min(call.state.settings.max_inputs, call.served.max_queue)


def check_length(value: Any, info: ValidationInfo, limit: Callable[[Any], int] = _max_inputs) -> Any:
    """`value`, unless it is a list that is longer than the limit."""
    most = limit(info.context)
    if isinstance(value, list) and len(value) > most:
        message = f"{info.field_name} has {len(value):,} items and this server takes {most:,}; send several requests"
        raise ApiError(400, "too_many_inputs", message, info.field_name)
    return value


WITHIN_MAX_INPUTS = BeforeValidator(check_length)
"""Refuses a list that is longer than --max-inputs, before its items are read."""


def _starts_with_id(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def _inputs(limit: Callable[[Call], int], *, pairs: bool) -> PlainValidator:
    """Gives a list of texts or a list of token-id lists, by the first item. One input alone becomes a list of one."""
    texts = _TEXTS_OR_PAIRS if pairs else _TEXTS

    def check(value: Any, info: ValidationInfo) -> list[Any]:
        if isinstance(value, str) or _starts_with_id(value) or (pairs and isinstance(value, dict)):
            value = [value]
        if not isinstance(value, list) or not value:
            raise ValueError("no inputs")
        check_length(value, info, limit)
        kind = _ID_LISTS if _starts_with_id(value[0]) else texts
        return kind.check(str(info.field_name), value)

    text_forms = _Filled | NamedPair | list[_Filled | _Pair] if pairs else _Filled | list[_Filled]
    return PlainValidator(check, json_schema_input_type=text_forms | _Ids | list[_Ids])


def _texts(value: Any, info: ValidationInfo) -> list[Any]:
    """Gives a list of texts. One alone becomes a list of one."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not texts:
        raise ValueError("no inputs")
    return _TEXTS.check(str(info.field_name), check_length(texts, info))


def _not_empty(text: str) -> str:
    if not text:
        raise MustBe("a string that is not empty")
    return text


_DESCRIBED = Field(description="a string, token ids, or a list of either")
Inputs = Annotated[list[Any], _inputs(_max_inputs, pairs=False), _DESCRIBED]
InputsOrPairs = Annotated[list[Any], _inputs(_max_inputs, pairs=True), _DESCRIBED]
Prompts = Annotated[list[Any], _inputs(max_prompts, pairs=False), _DESCRIBED]
Texts = Annotated[
    list[str],
    PlainValidator(_texts, json_schema_input_type=_Filled | list[_Filled]),
    Field(description="a string, or a list of them"),
]
Query = Annotated[str, AfterValidator(_not_empty), Field(description="a string")]
