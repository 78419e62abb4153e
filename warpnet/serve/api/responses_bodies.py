"""The body of `/v1/responses`. The server keeps no conversations, so each request holds the whole of one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator, with_config
from typing_extensions import TypedDict

from warpnet.serve.api.completion_bodies import NO_OP_VALUES, ConversationRequest, Message, ReasoningEffort
from warpnet.serve.api.inputs import WITHIN_MAX_INPUTS
from warpnet.serve.errors import ApiError
from warpnet.serve.http.schema import Count, Items, OptionalText, Schema, Tag


@with_config(ConfigDict(extra="ignore"))
class InputPart(TypedDict):
    """A part of a message's content. An earlier response's has more keys, which change no reply."""

    type: Literal["input_text", "output_text"]
    text: str


class InputMessage(Message):
    """One turn of a conversation, which may be an item of an earlier response's `output`."""

    type: Literal["message"] = Field("message", description='"message", the only kind of item that is supported')
    content: str | Annotated[list[InputPart], Field(fail_fast=True)] = Field(  # type: ignore[assignment]
        description="a string or a list of input_text or output_text parts"
    )
    id: Tag = None
    status: Tag = None
    phase: Tag = None

    @model_validator(mode="before")
    @classmethod
    def _report_the_kind_first(cls, values: Any) -> Any:
        """Another kind of item is the cause of the fields that it has and lacks."""
        if isinstance(values, dict) and values.get("type") not in (None, "message"):
            return {"type": values["type"], "role": "user", "content": ""}
        return values


class TextOptions(Schema):
    """The form of the reply."""

    no_op_values = {"format": [{"type": "text"}], "verbosity": ["medium"]}


class ReasoningOptions(Schema):
    """Whether the model reasons before it answers."""

    no_op_values = {"summary": ["auto"]}

    effort: ReasoningEffort = None


def _as_messages(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _refuse_state(_: object, info: ValidationInfo) -> None:
    message = f"{info.field_name} is not supported, since nothing is stored; send the whole conversation in input"
    raise ApiError(400, "unsupported", message, info.field_name)


_Stored = Annotated[None, Field(description="absent"), BeforeValidator(_refuse_state)]


class ResponsesRequest(ConversationRequest):
    """A conversation to answer."""

    no_op_values = NO_OP_VALUES | {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],  # a response has no reasoning items to encrypt
        "truncation": ["disabled"],
    }
    length_fields = ("max_output_tokens", *ConversationRequest.length_fields)

    input: Annotated[
        list[InputMessage],
        Field(min_length=1, fail_fast=True, description="a string or a list of messages"),
        Items("input", "an object with a role and a content"),
        WITHIN_MAX_INPUTS,
        BeforeValidator(_as_messages, json_schema_input_type=str | list[InputMessage]),
    ]
    instructions: OptionalText = None
    max_output_tokens: Count = None
    text: TextOptions | None = Field(None, description="an object")
    reasoning: ReasoningOptions | None = Field(None, description="an object")
    previous_response_id: _Stored = None
    conversation: _Stored = None

    @property
    def effort(self) -> str | None:
        return (self.reasoning.effort if self.reasoning else None) or self.reasoning_effort

    def template_messages(self) -> list[dict[str, str]]:
        """The conversation as a chat template reads it."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + [message.for_template() for message in self.input]
