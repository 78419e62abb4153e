"""A completion as OpenAI writes it: whole, or as the chunks of a stream."""

import os
import time
from collections.abc import Sequence
from typing import Any, Protocol

from warpnet.serve.api.completion_bodies import GenerationRequest
from warpnet.serve.errors import ApiError
from warpnet.serve.http.wire import event, to_json
from warpnet.tasks.generation import Generation


class Format(Protocol):
    """Writes the replies to one request. All but `whole` give the events of a stream."""

    def opening(self) -> bytes:
        """What comes before the first text."""

    def piece(self, index: int, text: str) -> bytes:
        """More text of reply `index`."""

    def end(self, index: int, result: Generation) -> bytes:
        """The end of reply `index`."""

    def closing(self, results: Sequence[Generation]) -> bytes:
        """What comes after the last reply has ended."""

    def failure(self, error: ApiError) -> bytes:
        """What ends the stream instead, if a reply fails."""

    def whole(self, results: Sequence[Generation]) -> bytes:
        """The JSON of a response that is not streamed."""


class TextFormat:
    """The `Format` of `/v1/completions`."""

    id_prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model: str, body: GenerationRequest) -> None:
        self._include_usage = body.include_usage
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{os.urandom(12).hex()}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        if body.include_usage:
            self._head["usage"] = None

    def opening(self) -> bytes:
        return b""

    def piece(self, index: int, text: str) -> bytes:
        return self._chunk(index, self._delta(text), None)

    def end(self, index: int, result: Generation) -> bytes:
        return self._chunk(index, self._delta(""), result.finish_reason)

    def closing(self, results: Sequence[Generation]) -> bytes:
        usage = event(self._head | {"choices": [], "usage": _usage(results)}) if self._include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body)

    def whole(self, results: Sequence[Generation]) -> bytes:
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
    """The `Format` of `/v1/chat/completions`."""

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
