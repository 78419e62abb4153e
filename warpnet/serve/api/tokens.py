"""`/tokenize` and `/detokenize`, with the fields that vLLM gives them."""

from typing import Annotated, Any

from pydantic import Field, model_validator
from typing_extensions import Self

from warpnet.serve.api.messages import Messages
from warpnet.serve.api.template_fields import ChatTemplateFields
from warpnet.serve.errors import invalid
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.schema import Flag, Items, OptionalText, Schema
from warpnet.serve.http.wire import to_json


class TokenizeRequest(ChatTemplateFields):
    """A text, or a conversation for the chat template."""

    model: OptionalText = None
    prompt: OptionalText = None
    messages: Messages = Field(default_factory=list)
    add_special_tokens: bool | None = Field(None, description="true or false")
    return_token_strs: Flag = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise invalid("prompt", "send either prompt, a string, or messages, a conversation")
        template_fields = sorted(self.model_fields_set & ChatTemplateFields.model_fields.keys())
        if self.prompt is not None and template_fields:
            raise invalid(template_fields[0], f"{template_fields[0]} applies only to messages")
        return self


class DetokenizeRequest(Schema):
    """Token ids to turn into text."""

    model: OptionalText = None
    tokens: Annotated[
        list[int], Field(fail_fast=True, description="a list of token ids"), Items("token", "an integer id")
    ]
    skip_special_tokens: Flag = False


async def tokenize(call: Call, body: TokenizeRequest) -> bytes:
    """The token ids of a text, or of the prompt that a conversation becomes. They are never cut."""
    instance = call.admit()
    model = instance.model
    messages = [message.for_template() for message in body.messages]
    call.log_inputs(1, messages[-1]["content"] if messages else body.prompt)
    # A chat template writes its own special tokens.
    special_tokens = not messages if body.add_special_tokens is None else body.add_special_tokens

    def build() -> bytes:
        text = model.chat_prompt(messages, **body.template_options()) if messages else body.prompt
        ids = model.tokenize(text, special_tokens=special_tokens)
        call.entry.input_tokens = len(ids)
        response: dict[str, Any] = {"tokens": ids, "count": len(ids), "max_model_len": instance.max_tokens}
        if body.return_token_strs:
            response["token_strs"] = list(map(instance.require_tokenizer().token, ids))
        return to_json(response)

    return await instance.in_thread(build, call.body_bytes)


async def detokenize(call: Call, body: DetokenizeRequest) -> bytes:
    """The text of token ids."""
    instance = call.admit()
    call.log_inputs(1, body.tokens)

    def build() -> bytes:
        return to_json({"prompt": instance.model.decode(body.tokens, special_tokens=not body.skip_special_tokens)})

    return await instance.in_thread(build, call.body_bytes)
