"""The base of every request body, and the wording of its errors.

A field's `description` completes the sentence "FIELD must be ...". It serves both the error and the OpenAPI document.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from warpnet.serve.errors import ApiError, invalid, shown

S = TypeVar("S", bound="Schema")

Text = Annotated[str, Field(description="a string")]
OptionalText = Annotated[str | None, Field(description="a string")]
Flag = Annotated[bool, Field(description="true or false")]
Switch = Annotated[bool | None, Field(description="true or false")]  # None leaves it to the model or the server
Count = Annotated[int | None, Field(ge=1, description="an integer of at least 1")]
Tag = Annotated[Any, Field(description="any value; it does not change the result")]


class MustBe(ValueError):
    """Raised by a validator whose words are more exact than its field's description."""


class _UnsupportedField(ValueError):
    """Its one argument is the field's name."""


@dataclass(frozen=True)
class Items:
    """Annotates a list whose bad item is reported as "NOUN 3 is ..., not EXPECTED"."""

    noun: str
    expected: str

    def error(self, field: str, index: int, item: object) -> ApiError:
        """The error for one item."""
        return invalid(field, f"{self.noun} {index} is {shown(item)}, not {self.expected}")


class Schema(BaseModel):
    """A JSON object in a request. No value is converted, a null counts as absent, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")

    no_op_values: ClassVar[Mapping[str, Collection[object]]] = {}
    """Fields that are not implemented, each with the values that ask for nothing and are therefore accepted."""

    @classmethod
    def read(cls: type[S], values: dict[str, Any], context: object = None, prefix: str = "") -> S:
        """The checked object, or an `ApiError` for its first fault, which has `prefix` before the field's name.

        Validators find `context` in their `info`.
        """
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as failure:
            first = failure.errors(include_url=False, include_input=False)[0]
        raise _explain(cls, values, first["loc"], first.get("ctx", {}).get("error"), prefix)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_no_ops(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kept = {}
        for name, value in values.items():
            if value is None:
                continue
            if name in cls.__pydantic_fields__:
                kept[name] = value
            elif value not in cls.no_op_values.get(name, ()):
                raise _UnsupportedField(name)
        return kept


def count_up_to(limit: Callable[[Any], int]) -> BeforeValidator:
    """Checks an integer from 1 to `limit(context)`."""

    def check(value: object, info: ValidationInfo) -> object:
        most = limit(info.context)
        if type(value) is not int or not 1 <= value <= most:
            raise MustBe(f"an integer from 1 to {most}")
        return value

    return BeforeValidator(check)


def one_of(choices: Callable[[Any], Sequence[str]]) -> BeforeValidator:
    """Checks a string among `choices(context)`."""

    def check(value: object, info: ValidationInfo) -> object:
        allowed = choices(info.context)
        if value not in allowed:
            raise MustBe(f"one of {', '.join(allowed)}")
        return value

    return BeforeValidator(check)


def _explain(
    schema: type[Schema], values: dict[str, Any], location: Sequence[Any], cause: object, prefix: str
) -> ApiError:
    """Follows pydantic's `location` of an error down to the object that holds the bad field."""
    if not location:
        assert isinstance(cause, _UnsupportedField)
        return _unsupported(schema, values, cause.args[0], prefix)
    name, *inside = location
    field, value, path = schema.model_fields[name], values.get(name), prefix + name
    nested = _nested_schema(field.annotation)
    items = next((note for note in field.metadata if isinstance(note, Items)), None)
    if items and inside and isinstance(value, list):
        index, *inside = inside
        if nested and isinstance(value[index], dict):
            return _explain(nested, value[index], inside, cause, f"{path}[{index}].")
        return items.error(path, index, value[index])
    if nested and not items and isinstance(value, dict):
        return _explain(nested, value, inside, cause, f"{path}.")
    expected = cause if isinstance(cause, MustBe) else field.description
    got = "and is missing" if value is None else f"got {shown(value)}"
    return invalid(path, f"{path} must be {expected}, {got}")


def _nested_schema(annotation: Any) -> type[Schema] | None:
    """The schema in an annotation such as `X`, `X | None` or `list[X]`."""
    candidates = (annotation, *get_args(annotation))
    return next((kind for kind in candidates if Schema in getattr(kind, "__mro__", ())), None)


def _unsupported(schema: type[Schema], values: dict[str, Any], name: str, prefix: str) -> ApiError:
    path = f"{prefix}{name:.60}"
    if name in schema.no_op_values:
        return ApiError(400, "unsupported", f"{path}={shown(values[name])} is not supported; leave it out", path)
    own_first = dict.fromkeys(key for parent in schema.__mro__ for key in inspect.get_annotations(parent))
    known = ", ".join(key for key in own_first if key in schema.model_fields)
    return ApiError(400, "unsupported", f"{path} is not supported; the fields here are {known}", path)
