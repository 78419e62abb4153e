"""The body of `/v1/responses`. The server keeps no conversations, so each request holds the whole of one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator
from typing_extensions import Self

from warpnet.serve.api.completion_bodies import NO_OP_VALUES, ConversationRequest
from warpnet.serve.api.reply_forms import TextFormatOption
from warpnet.serve.api.responses_input import Input
from warpnet.serve.api.template_fields import ReasoningEffort
from warpnet.serve.errors import ApiError, invalid
from warpnet.serve.http.schema import Count, OptionalText, Schema

_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED = "reasoning.encrypted_content"  # it adds nothing, since reasoning is sent as plain text


class TextOptions(Schema):
    """The form of the reply."""

    no_op_values = {"verbosity": ["medium"]}

    format: TextFormatOption = None


class ReasoningOptions(Schema):
    """How much the model reasons before it answers. A response then has that reasoning whole, and no summary."""

    effort: ReasoningEffort = None
    summary: Literal["auto"] | None = Field(None, description='"auto"')


def _refuse_state(_: object, info: ValidationInfo) -> None:
    message = f"{info.field_name} is not supported, since nothing is stored; send the whole conversation in input"
    raise ApiError(400, "unsupported", message, info.field_name)


_Stored = Annotated[None, Field(description="absent"), BeforeValidator(_refuse_state)]


class ResponsesRequest(ConversationRequest):
    """A conversation to answer."""

    no_op_values = NO_OP_VALUES | {
        "background": [False],
        "truncation": ["disabled"],
    }
    length_fields = ("max_output_tokens", *ConversationRequest.length_fields)

    input: Input
    instructions: OptionalText = None
    max_output_tokens: Count = None
    text: TextOptions = Field(default_factory=TextOptions, description="an object")
    reasoning: ReasoningOptions | None = Field(None, description="an object")
    previous_response_id: _Stored = None
    conversation: _Stored = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default_factory=list, fail_fast=True, description=f"a list of {_LOGPROBS} and {_ENCRYPTED}"
    )

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        if self.response_format is not None and self.text.format is not None:
            raise invalid("response_format", "response_format and text.format each give the reply's form; send one")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs or (0 if _LOGPROBS in self.include else None)

    @property
    def reply_schema(self) -> object:
        return self.response_format if self.text.format is None else self.text.format

    @property
    def effort(self) -> str | None:
        return (self.reasoning.effort if self.reasoning else None) or self.reasoning_effort

    @property
    def asks_for_reasoning(self) -> bool:
        return super().asks_for_reasoning or bool(self.reasoning and self.reasoning.summary)

    def template_messages(self) -> list[dict[str, Any]]:
        """The conversation as a chat template reads it."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + self.input
