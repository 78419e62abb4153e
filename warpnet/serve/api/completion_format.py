"""A completion as OpenAI writes it: whole, or as the chunks of a stream."""

import os
import time
from collections.abc import Sequence
from typing import Any

from warpnet.serve.http.wire import event, to_json
from warpnet.tasks.generation import Generation


class TextFormat:
    """Writes one response of `/v1/completions`."""

    id_prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model: str, *, stream: bool, include_usage: bool) -> None:
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{os.urandom(12).hex()}",
            "object": self.chunk_kind if stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        if include_usage:
            self._head["usage"] = None

    def opening(self) -> bytes:
        """The events that come before a stream's first text."""
        return b""

    def piece(self, index: int, text: str, finish_reason: str | None = None) -> bytes:
        """The event for more text of choice `index`, or for its end."""
        return self._chunk(index, self._delta(text), finish_reason)

    def usage(self, results: Sequence[Generation]) -> bytes:
        """The event with a stream's token counts."""
        return event(self._head | {"choices": [], "usage": _usage(results)})

    def whole(self, results: Sequence[Generation]) -> bytes:
        """The JSON of a response that is not streamed."""
        choices = [
            {"index": index, "logprobs": None, "finish_reason": result.finish_reason, **self._content(result)}
            for index, result in enumerate(results)
        ]
        return to_json(self._head | {"choices": choices, "usage": _usage(results)})

    def _delta(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _content(self, result: Generation) -> dict[str, Any]:
        return {"text": result.text}

    def _chunk(self, index: int, delta: dict[str, Any], finish_reason: str | None) -> bytes:
        choice = {"index": index, **delta, "logprobs": None, "finish_reason": finish_reason}
        return event(self._head | {"choices": [choice]})


class ChatFormat(TextFormat):
    """Writes one response of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def opening(self) -> bytes:
        return self._chunk(0, {"delta": {"role": "assistant", "content": ""}}, None)

    def _delta(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}

    def _content(self, result: Generation) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": result.text}}


def _usage(results: Sequence[Generation]) -> dict[str, object]:
    prompt_tokens = sum(len(result.prompt_ids) for result in results)
    completion_tokens = sum(len(result.token_ids) for result in results)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(result.reused_tokens for result in results)},
    }
