"""Fits a conversation to gpt-oss's chat template, which refuses or silently drops some that other templates take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warpnet.tasks.text.chat import Message

_INSTRUCTING_ROLES = ("system", "developer")


def described(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The template needs a description of every tool."""
    return [{**tool, "function": {"description": "", **tool["function"]}} for tool in tools]


def fitted(messages: list[Message]) -> list[Message]:
    """The template shows instructions only from the first message, and only the first call of a message."""
    instructions = [message.get("content", "") for message in messages if message["role"] in _INSTRUCTING_ROLES]
    chat = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    waiting: list[Message] = []  # calls, each of which goes just before its result
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [call["tool_calls"][0].get("id") for call in waiting]
            chat.append(
                waiting.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id", ...) in ids else 0)
            )
        else:
            chat, waiting = chat + waiting, []
        if message.get("tool_calls"):
            waiting = list(_single_calls(message))
        elif message["role"] not in _INSTRUCTING_ROLES:
            chat.append(message)
    return chat + waiting


def _single_calls(message: Message) -> Iterator[Message]:
    """A message with a call has a place for one text, which it shows as reasoning."""
    text = "\n\n".join(filter(None, (message.get("thinking"), message.get("content"))))
    for index, call in enumerate(message["tool_calls"]):
        yield {"role": message["role"], "content": "" if index else text, "tool_calls": [call]}
