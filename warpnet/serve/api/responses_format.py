"""A response of OpenAI's Responses API: whole, or as the events of a stream.

Its `output` is a list of items. A stream announces each item and each part of one, fills the part, and closes both.
"""

import os
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from warpnet.serve.api.responses_bodies import ResponsesRequest
from warpnet.serve.errors import ApiError
from warpnet.serve.http.wire import event, to_json
from warpnet.tasks.generation import Generation


class ResponsesFormat:
    """The `Format` of `/v1/responses`."""

    def __init__(self, model: str, body: ResponsesRequest) -> None:
        self._head = {
            "id": f"resp_{os.urandom(12).hex()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "store": False,
        }
        self._message_id = f"msg_{os.urandom(12).hex()}"
        self._text_place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        self._sequence_numbers = count()

    def opening(self) -> bytes:
        response = self._head | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events = [
            self._event("response.created", response=response),
            self._event("response.in_progress", response=response),
            self._event("response.output_item.added", output_index=0, item=self._message("in_progress", [])),
            self._event("response.content_part.added", **self._text_place, part=_text_part("")),
        ]
        return b"".join(events)

    def piece(self, index: int, text: str) -> bytes:
        return self._event("response.output_text.delta", **self._text_place, delta=text, logprobs=[])

    def end(self, index: int, result: Generation) -> bytes:
        part = _text_part(result.text)
        events = [
            self._event("response.output_text.done", **self._text_place, text=result.text, logprobs=[]),
            self._event("response.content_part.done", **self._text_place, part=part),
            self._event("response.output_item.done", output_index=0, item=self._message(_status(result), [part])),
        ]
        return b"".join(events)

    def closing(self, results: Sequence[Generation]) -> bytes:
        return self._event(f"response.{_status(results[0])}", response=self._response(results[0]))

    def failure(self, error: ApiError) -> bytes:
        """The event has the API's own fields, and also the `error` object on which OpenAI's client raises."""
        details = error.body["error"]
        return self._event("error", code=error.code, message=details["message"], param=error.param, error=details)

    def whole(self, results: Sequence[Generation]) -> bytes:
        return to_json(self._response(results[0]))

    def _response(self, result: Generation) -> dict[str, Any]:
        status = _status(result)
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._message(status, [_text_part(result.text)])],
            "usage": _usage(result),
        }

    def _message(self, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        return {"id": self._message_id, "type": "message", "role": "assistant", "status": status, "content": parts}

    def _event(self, kind: str, **fields: Any) -> bytes:
        data = {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
        return f"event: {kind}\n".encode() + event(data)


def _status(result: Generation) -> str:
    return "incomplete" if result.finish_reason == "length" else "completed"


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


def _usage(result: Generation) -> dict[str, Any]:
    return {
        "input_tokens": len(result.prompt_ids),
        "input_tokens_details": {"cached_tokens": result.reused_tokens, "cache_write_tokens": 0},
        "output_tokens": len(result.token_ids),
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": len(result.prompt_ids) + len(result.token_ids),
    }
