"""The messages of a chat."""

from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator, with_config
from typing_extensions import TypedDict

from warpnet.serve.api.inputs import WITHIN_MAX_INPUTS
from warpnet.serve.http.schema import Items, OptionalText, Schema, Tag

_Role = Literal["system", "developer", "user", "assistant", "tool"]
NO_MEDIA = "(images and other media are not supported, even by a multimodal checkpoint)"


@with_config(ConfigDict(extra="ignore"))
class TextPart(TypedDict):
    """A part of a message's content. Other keys, such as `cache_control`, are hints that change no reply."""

    type: Literal["text"]
    text: str


@with_config(ConfigDict(extra="ignore"))
class CalledFunction(TypedDict):
    """A tool's name and arguments, which OpenAI's clients hold as a JSON text."""

    name: str
    arguments: str | dict[str, Any]


@with_config(ConfigDict(extra="ignore"))
class EarlierCall(TypedDict):
    """A call in an assistant's message. Clients add keys of their own, such as `index`."""

    id: str
    function: CalledFunction


class Message(Schema):
    """One turn of a conversation."""

    no_op_values = {"annotations": [[]], "refusal": [""]}

    role: _Role = Field(description=f"one of {', '.join(get_args(_Role))}")
    name: OptionalText = None
    reasoning_content: OptionalText = None
    reasoning: OptionalText = None
    tool_calls: list[EarlierCall] | None = Field(
        None, fail_fast=True, description="a list of calls, each with an id and a function's name and arguments"
    )
    tool_call_id: OptionalText = None
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = Field(
        None, validate_default=True, description=f"a string or a list of text parts {NO_MEDIA}"
    )
    parsed: Tag = None  # OpenAI's client keeps a copy of the content here

    @model_validator(mode="before")
    @classmethod
    def _report_the_role_first(cls, values: Any) -> Any:
        """An unknown role is the cause of the unknown fields that come with it."""
        if isinstance(values, dict) and values.get("role") not in get_args(_Role):
            return {"role": values.get("role")}
        return values

    @field_validator("content")
    @classmethod
    def _require_something(cls, content: object, info: ValidationInfo) -> object:
        if content is None and not any(map(info.data.get, ("tool_calls", "reasoning_content", "reasoning"))):
            raise ValueError("nothing is said")
        return content

    def for_template(self) -> dict[str, Any]:
        """The message as a chat template reads it."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning or None,
            "tool_calls": [{"type": "function", **call} for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        return {"role": template_role(self.role), "content": joined_text(self.content or ""), **given}


Messages = Annotated[
    list[Message],
    Field(min_length=1, fail_fast=True, description="a list of messages"),
    Items("message", "an object with a role and a content"),
    WITHIN_MAX_INPUTS,
]


def template_role(role: str) -> str:
    """Few chat templates know OpenAI's newer name for the system."""
    return "system" if role == "developer" else role


def joined_text(content: str | list[Any]) -> str:
    """A content that may be a list of parts, as one text."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
