"""The `input` of `/v1/responses`: a list of items, which may be those of an earlier response's `output`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PlainValidator, ValidationInfo, with_config
from typing_extensions import TypedDict

from warpnet.serve.api.inputs import check_length
from warpnet.serve.api.messages import NO_MEDIA, joined_text, template_role
from warpnet.serve.errors import invalid, shown
from warpnet.serve.http.schema import Items, OptionalText, Schema, Tag, Text

_Chat = list[dict[str, Any]]


@with_config(ConfigDict(extra="ignore"))
class InputPart(TypedDict):
    """A part of an item's text. An earlier response's has more keys, which change no reply."""

    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


_Content = Annotated[
    str | Annotated[list[InputPart], Field(fail_fast=True)],
    Field(description=f"a string or a list of input_text or output_text parts {NO_MEDIA}"),
]


class _Item(Schema):
    id: Tag = None
    status: Tag = None


class MessageItem(_Item):
    """One turn of a conversation."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = Field(
        description="one of system, developer, user, assistant"
    )
    content: _Content
    name: OptionalText = None
    phase: Tag = None

    def add_to(self, chat: _Chat) -> None:
        """An assistant's text completes the turn that its reasoning or its calls began."""
        message = {"role": template_role(self.role), "content": joined_text(self.content)}
        if self.name is not None:
            message["name"] = self.name
        if self.role == "assistant" and chat and chat[-1]["role"] == "assistant" and not chat[-1]["content"]:
            chat[-1] |= message
        else:
            chat.append(message)


class ReasoningItem(_Item):
    """What the model thought before a reply or a call."""

    type: Literal["reasoning"]
    content: _Content = ""
    summary: Tag = None

    def add_to(self, chat: _Chat) -> None:
        """It belongs to the assistant's turn."""
        if text := joined_text(self.content):
            turn = _assistants_turn(chat)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text


class FunctionCallItem(_Item):
    """A call that the model made."""

    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: Text
    parsed_arguments: Tag = None  # OpenAI's client keeps a copy of the arguments here

    def add_to(self, chat: _Chat) -> None:
        """Neighbouring calls share a turn."""
        call = {"id": self.call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        _assistants_turn(chat).setdefault("tool_calls", []).append(call)


class FunctionOutputItem(_Item):
    """The result of a call."""

    type: Literal["function_call_output"]
    call_id: Text
    output: _Content

    def add_to(self, chat: _Chat) -> None:
        """It is a message with the role `tool`."""
        chat.append({"role": "tool", "tool_call_id": self.call_id, "content": joined_text(self.output)})


InputItem = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem
_KINDS: dict[str, type[InputItem]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
}


def _assistants_turn(chat: _Chat) -> dict[str, Any]:
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": ""})
    return chat[-1]


def _read_item(index: int, item: object) -> InputItem:
    if not isinstance(item, dict):
        raise Items("input", "an object with a role and a content").error("input", index, item)
    kind, prefix = item.get("type") or "message", f"input[{index}]."
    if not isinstance(kind, str) or kind not in _KINDS:
        raise invalid(f"{prefix}type", f"{prefix}type must be one of {', '.join(_KINDS)}, got {shown(kind)}")
    return _KINDS[kind].read(item | {"type": kind}, prefix=prefix)


def _read_input(value: object, info: ValidationInfo) -> _Chat:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else check_length(value, info)
    chat: _Chat = []
    for index, item in enumerate(items if isinstance(items, list) else ()):
        _read_item(index, item).add_to(chat)
    if not chat:
        raise ValueError("no messages")
    return chat


Input = Annotated[
    _Chat,
    PlainValidator(_read_input, json_schema_input_type=str | list[InputItem]),
    Field(description="a string or a list of messages"),
]
"""Once read, it is the conversation as a chat template takes it."""
