"""The body of `/v1/responses`. The server keeps no conversations, so each request holds the whole of one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from warpnet.serve.api.completion_bodies import NO_OP_VALUES, ConversationRequest, ReasoningEffort
from warpnet.serve.api.responses_input import Input
from warpnet.serve.errors import ApiError
from warpnet.serve.http.schema import Count, OptionalText, Schema


class TextOptions(Schema):
    """The form of the reply."""

    no_op_values = {"format": [{"type": "text"}], "verbosity": ["medium"]}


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
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning is sent as plain text
        "truncation": ["disabled"],
    }
    length_fields = ("max_output_tokens", *ConversationRequest.length_fields)

    input: Input
    instructions: OptionalText = None
    max_output_tokens: Count = None
    text: TextOptions | None = Field(None, description="an object")
    reasoning: ReasoningOptions | None = Field(None, description="an object")
    previous_response_id: _Stored = None
    conversation: _Stored = None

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
