"""A response of OpenAI's Responses API: whole, or as the events of a stream.

Its `output` is a list of items. A stream announces each item and each part of one, fills the part, and closes both.
"""

import os
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from warpnet.serve.api.choices import Choice
from warpnet.serve.api.completion_format import arguments_text
from warpnet.serve.api.logprobs import as_objects
from warpnet.serve.api.responses_bodies import ResponsesRequest
from warpnet.serve.errors import ApiError
from warpnet.serve.http.wire import event, to_json
from warpnet.tasks.generation import Delta, Generation, ToolCall

_Json = dict[str, Any]


class ResponsesFormat:
    """The `Format` of `/v1/responses`. A whole response is built as a streamed one is, and its events are dropped."""

    def __init__(self, model: str, body: ResponsesRequest) -> None:
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }
        self._output: list[_Json] = []
        self._part: _Json | None = None  # that of the last item, while it is open
        self._logprobs: list[_Json] = []  # of the tokens since the last message
        self._sequence_numbers = count()
        self._events: list[bytes] = []

    def opening(self) -> bytes:
        response = self._head | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        self._add_event("response.created", response=response)
        self._add_event("response.in_progress", response=response)
        return self._take_events()

    def piece(self, choice: Choice, deltas: Sequence[Delta]) -> bytes:
        for delta in deltas:
            if delta.tool_call:
                self._add_call(delta.tool_call)
            elif delta.reasoning:
                self._add_text("reasoning_text", delta.reasoning)
            elif delta.content:
                self._add_text("output_text", delta.content, logprobs=self._take_logprobs(choice))
        return self._take_events()

    def end(self, choice: Choice) -> bytes:
        if all(item["type"] == "reasoning" for item in self._output):
            self._open_text("output_text")
        self._take_logprobs(choice)
        self._close_text(_status(choice.result))
        return self._take_events()

    def closing(self, choices: Sequence[Choice]) -> bytes:
        self._add_event(f"response.{_status(choices[0].result)}", response=self._response(choices[0]))
        return self._take_events()

    def failure(self, error: ApiError) -> bytes:
        """The event has the API's own fields, and also the `error` object on which OpenAI's client raises."""
        details = error.body["error"]
        self._add_event("error", code=error.code, message=details["message"], param=error.param, error=details)
        return self._take_events()

    def whole(self, choices: Sequence[Choice]) -> bytes:
        (choice,) = choices
        result = choice.result
        calls = [Delta(tool_call=call) for call in result.tool_calls]
        self.piece(choice, [Delta(reasoning=result.reasoning or ""), Delta(content=result.content), *calls])
        self.end(choice)
        return to_json(self._response(choice))

    def _response(self, choice: Choice) -> _Json:
        status = _status(choice.result)
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": _usage(choice),
        }

    def _take_logprobs(self, choice: Choice) -> list[_Json]:
        new = as_objects(choice.take_logprobs() or [])
        self._logprobs += new
        return new

    def _add_text(self, kind: str, text: str, **extras: Any) -> None:
        part = self._part if self._part and self._part["type"] == kind else self._open_text(kind)
        part["text"] += text
        self._add_event(f"response.{kind}.delta", **self._place(), content_index=0, delta=text, **extras)

    def _open_text(self, kind: str) -> _Json:
        part: _Json = {"type": kind, "text": ""}
        if kind == "output_text":
            part["annotations"] = []
            self._open_item({"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []})
        else:
            self._open_item({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []})
        self._add_event("response.content_part.added", **self._place(), content_index=0, part=part)
        self._part = part
        return part

    def _close_text(self, status: str) -> None:
        part, self._part = self._part, None
        if part is None:
            return
        extras: _Json = {}
        if part["type"] == "output_text":
            extras["logprobs"] = part["logprobs"] = self._logprobs
            self._logprobs = []
        self._add_event(f"response.{part['type']}.done", **self._place(), content_index=0, text=part["text"], **extras)
        self._add_event("response.content_part.done", **self._place(), content_index=0, part=part)
        self._close_item(status, content=[part])

    def _add_call(self, call: ToolCall) -> None:
        arguments = arguments_text(call)
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        self._open_item(item)
        self._add_event("response.function_call_arguments.delta", **self._place(), delta=arguments)
        self._add_event("response.function_call_arguments.done", **self._place(), name=call.name, arguments=arguments)
        self._close_item("completed", arguments=arguments)

    def _open_item(self, item: _Json) -> None:
        self._close_text("completed")
        self._output.append(item | {"status": "in_progress"})
        self._add_event("response.output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_item(self, status: str, **fields: Any) -> None:
        self._output[-1].update(fields, status=status)
        self._add_event("response.output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _place(self) -> _Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _add_event(self, kind: str, **fields: Any) -> None:
        data = {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
        self._events.append(f"event: {kind}\n".encode() + event(data))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def _status(result: Generation) -> str:
    return "incomplete" if result.finish_reason == "length" else "completed"


def _usage(choice: Choice) -> _Json:
    result = choice.result
    return {
        "input_tokens": len(result.prompt_ids),
        "input_tokens_details": {"cached_tokens": result.reused_tokens, "cache_write_tokens": 0},
        "output_tokens": len(result.token_ids),
        "output_tokens_details": {"reasoning_tokens": choice.count_reasoning_tokens()},
        "total_tokens": len(result.prompt_ids) + len(result.token_ids),
    }
