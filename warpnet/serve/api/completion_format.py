"""A completion as OpenAI writes it: whole, or as the chunks of a stream."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Protocol

from warpnet.serve.api.choices import Choice
from warpnet.serve.api.completion_bodies import GenerationRequest
from warpnet.serve.api.logprobs import Place, as_columns, as_objects
from warpnet.serve.errors import ApiError
from warpnet.serve.http.wire import event, to_json
from warpnet.tasks.generation import Delta, ToolCall

_Json = dict[str, Any]


class Format(Protocol):
    """Writes the replies to one request. All but `whole` give the events of a stream."""

    def opening(self) -> bytes:
        """What comes before the first text."""

    def piece(self, choice: Choice, deltas: Sequence[Delta]) -> bytes:
        """More of a reply."""

    def end(self, choice: Choice) -> bytes:
        """The end of a reply."""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        """What comes after the last reply has ended."""

    def failure(self, error: ApiError) -> bytes:
        """What ends the stream instead, if a reply fails."""

    def whole(self, choices: Sequence[Choice]) -> bytes:
        """The JSON of a response that is not streamed."""


class TextFormat:
    """The `Format` of `/v1/completions`."""

    id_prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model: str, body: GenerationRequest) -> None:
        self._body = body
        self._head: _Json = {
            "id": f"{self.id_prefix}-{os.urandom(12).hex()}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        if body.include_usage:
            self._head["usage"] = None

    def opening(self) -> bytes:
        return b""

    def piece(self, choice: Choice, deltas: Sequence[Delta]) -> bytes:
        return b"".join(self._chunk(self._entry(choice, self._delta(choice, delta), None)) for delta in deltas)

    def end(self, choice: Choice) -> bytes:
        return self._chunk(self._entry(choice, self._delta(choice, Delta()), choice.result.finish_reason))

    def closing(self, choices: Sequence[Choice]) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage(choices)}) if self._body.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body)

    def whole(self, choices: Sequence[Choice]) -> bytes:
        entries = [self._entry(choice, self._content(choice), choice.result.finish_reason) for choice in choices]
        return to_json(self._head | {"choices": entries, "usage": self._usage(choices)})

    def _delta(self, choice: Choice, delta: Delta) -> _Json:
        return {"text": choice.take_echo() + delta.content}

    def _content(self, choice: Choice) -> _Json:
        return {"text": choice.take_echo() + choice.result.text}

    def _logprobs(self, places: Sequence[Place]) -> _Json:
        return as_columns(places)

    def _entry(self, choice: Choice, fields: _Json, finish_reason: str | None) -> _Json:
        places = choice.take_logprobs()
        logprobs = None if places is None else self._logprobs(places)
        return {"index": choice.index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}

    def _chunk(self, entry: _Json) -> bytes:
        return event(self._head | {"choices": [entry]})

    def _usage(self, choices: Sequence[Choice]) -> _Json:
        firsts = choices[:: self._body.samples]  # a prompt counts once
        prompt_tokens = sum(len(choice.result.prompt_ids) for choice in firsts)
        completion_tokens = sum(len(choice.result.token_ids) for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.result.reused_tokens for choice in firsts)},
        }


class ChatFormat(TextFormat):
    """The `Format` of `/v1/chat/completions`. Clients know two names for the reasoning, so it has both."""

    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: str, body: GenerationRequest) -> None:
        super().__init__(model, body)
        self._call_indices: defaultdict[int, Iterator[int]] = defaultdict(count)  # by the choice's index

    def opening(self) -> bytes:
        entry = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk({"index": index, **entry}) for index in range(self._body.samples))

    def _delta(self, choice: Choice, delta: Delta) -> _Json:
        if delta.tool_call:
            call = {"index": next(self._call_indices[choice.index]), **_call(delta.tool_call)}
            return {"delta": {"tool_calls": [call]}}
        return {"delta": {"content": delta.content} if delta.content else _reasoning(delta.reasoning)}

    def _content(self, choice: Choice) -> _Json:
        result = choice.result
        message = {"role": "assistant", "content": result.content, **_reasoning(result.reasoning)}
        if result.tool_calls:
            message |= {"content": result.content or None, "tool_calls": list(map(_call, result.tool_calls))}
        return {"message": message}

    def _logprobs(self, places: Sequence[Place]) -> _Json:
        return {"content": as_objects(places), "refusal": None}


def arguments_text(call: ToolCall) -> str:
    """A call's arguments as a JSON text. orjson would refuse an integer of over 64 bits."""
    return json.dumps(call.arguments, ensure_ascii=False)


def _call(call: ToolCall) -> _Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}


def _reasoning(text: str | None) -> _Json:
    return {"reasoning_content": text, "reasoning": text} if text else {}
