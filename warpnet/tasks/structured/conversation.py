"""Puts tools, calls and their results into the messages, for a chat template that has no place for them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from warpnet.errors import InputTypeError
from warpnet.tasks.faults import blame
from warpnet.tasks.structured.formats import TAGGED
from warpnet.tasks.text.chat import Message

_TOOLS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form, with its name and its arguments as JSON:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>
Its result will come back inside <tool_response> tags. If no function is needed, answer directly."""


def with_parsed_arguments(messages: list[Message], index: int) -> list[Message]:
    """OpenAI's clients hold a call's arguments as a JSON text, which most templates would quote a second time."""
    parsed = []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
                expected = "a list of dicts, each with a 'function' that has a 'name'"
                raise blame(InputTypeError, index, f"has {calls!r:.60} as the calls of message {place}, not {expected}")
            message = message | {"tool_calls": [_parsed_call(call) for call in calls]}
        parsed.append(message)
    return parsed


def with_calls_as_text(messages: list[Message], *, rewrite_results: bool) -> list[Message]:
    """Calls become part of the assistant's content. With `rewrite_results`, their results become a user's message."""
    rewritten: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        content = message.get("content", "")
        if calls := message.get("tool_calls"):
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            rewritten.append(others | {"content": "\n".join(filter(None, [content, *map(_call_text, calls)]))})
        elif message["role"] == "tool" and rewrite_results:
            earlier = [rewritten.pop()["content"]] if previous.get("role") == "tool" else []  # roles must alternate
            result = f"<tool_response>\n{content}\n</tool_response>"
            rewritten.append({"role": "user", "content": "\n".join([*earlier, result])})
        else:
            rewritten.append(message)
    return rewritten


def with_tools_described(messages: list[Message], tools: Sequence[Mapping[str, Any]], role: str) -> list[Message]:
    """The tools end the first system message, or begin the first user message, as `role` says."""
    text = _TOOLS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    first, *rest = messages
    if first["role"] != role:
        return [{"role": role, "content": text}, *messages]
    parts = [first.get("content"), text] if role == "system" else [text, first.get("content")]
    return [first | {"content": "\n\n".join(filter(None, parts))}, *rest]


def _is_call(call: object) -> bool:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _parsed_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function", call)
    if isinstance(text := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # a malformed call is shown as it was made
            if isinstance(arguments := json.loads(text or "{}"), dict):
                function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def _call_text(call: Mapping[str, Any]) -> str:
    function, (before, after) = call.get("function", call), TAGGED.call
    arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False, default=str)
    return before.replace("NAME", function["name"]) + arguments + after
