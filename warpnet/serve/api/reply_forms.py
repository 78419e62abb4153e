"""The fields that hold a reply to a JSON schema. Once read, each is that schema, or None for plain text."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import NotRequired, TypedDict

_Kind = Literal["text", "json_object", "json_schema"]
_KINDS = 'an object whose type is "text", "json_object" or "json_schema"'


@with_config(ConfigDict(extra="forbid"))
class NamedSchema(TypedDict, total=False):
    """A reply always fits its `schema`, so `strict` adds nothing. The model sees none of these."""

    schema: dict[str, Any] | None
    name: str | None
    description: str | None
    strict: bool | None


@with_config(ConfigDict(extra="forbid"))
class NestedForm(TypedDict):
    """A chat's or a completion's `response_format`."""

    type: _Kind | Literal["json"]  # huggingface_hub's manual has this name for "json_object"
    json_schema: NotRequired[NamedSchema | None]
    value: NotRequired[dict[str, Any] | None]  # where huggingface_hub's client puts the schema of a "json_object"


@with_config(ConfigDict(extra="forbid"))
class FlatForm(NamedSchema):
    """A response's `text.format`."""

    type: _Kind


def _check_size(form: object) -> object:
    """pydantic would build an error for each unknown key, and there may be a million."""
    if isinstance(form, dict):
        inner = form.get("json_schema")
        if max(len(form), len(inner) if isinstance(inner, dict) else 0) > len(FlatForm.__annotations__):
            raise ValueError("too many keys")
    return form


def _schema(kind: str, given: dict[str, Any] | None) -> dict[str, Any] | None:
    if (kind == "json_schema") != (given is not None):
        raise ValueError("the schema does not go with the type")
    return {"type": "object"} if kind == "json_object" else given


def _read_nested(form: NestedForm) -> dict[str, Any] | None:
    kind = "json_object" if form["type"] == "json" else form["type"]
    schema = _schema(kind, (form.get("json_schema") or NamedSchema()).get("schema"))
    if form.get("value") is None:
        return schema
    if kind != "json_object":
        raise ValueError("the value does not go with the type")
    return form["value"]


def _read_flat(form: FlatForm) -> dict[str, Any] | None:
    return _schema(form["type"], form.get("schema"))


ResponseFormat = Annotated[
    NestedForm | None,
    BeforeValidator(_check_size),
    AfterValidator(_read_nested),
    Field(description=f"{_KINDS}, the last with a json_schema that holds a schema"),
]
TextFormatOption = Annotated[
    FlatForm | None,
    BeforeValidator(_check_size),
    AfterValidator(_read_flat),
    Field(description=f"{_KINDS}, the last with a schema"),
]
