"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from warpnet.serve.api import prompts
from warpnet.serve.api.body import Body
from warpnet.serve.errors import invalid
from warpnet.serve.http.endpoint import Call, event, to_json
from warpnet.serve.runtime.served import ServedModel
from warpnet.tasks.generate.replies import Reply
from warpnet.tasks.generation import Generation

# An event holds the GIL, which the engine needs, for about 50 µs, and a GPU writes tens of thousands of pieces a
# second. So a stream joins its pieces for a while, and for longer when there are many streams.
_LEAST_PAUSE, _PAUSE_EACH, _MOST_PAUSE = 0.025, 0.001, 0.1
# Tokenising can take a hundred times a text's size in memory, and seconds. Large bodies take turns in one thread.
_LARGE_BYTES, _SLOW_LANE = 1 << 17, ThreadPoolExecutor(1, "warpnet-large-prompts")


class _OutputQueue:
    """Carries pieces and finished replies from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()
        self._items: deque[tuple[int, str | Reply]] = deque()
        self._hungry = False

    def put_text(self, index: int, piece: str) -> None:
        self._items.append((index, piece))
        if self._hungry:
            self._hungry = False
            self._wake()

    def put_end(self, index: int, reply: Reply) -> None:
        self._items.append((index, reply))
        self._wake()

    async def take(self, pause: float) -> list[tuple[int, str | Reply]]:
        """What has come, once there is something and either `pause` is over or a reply has ended."""
        if pause:
            timer = self._loop.call_later(pause, self._ready.set)
            await self._ready.wait()
            timer.cancel()
        while True:
            self._ready.clear()
            self._hungry = True  # before the test, so that a piece that comes between them still wakes this
            if self._items:
                self._hungry = False
                return [self._items.popleft() for _ in range(len(self._items))]
            await self._ready.wait()

    def _wake(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._ready.set)


class _Formatter:
    """Writes one response in the form of its route."""

    def __init__(self, model: str, *, chat: bool, stream: bool, counts: bool) -> None:
        kind = ("chat.completion.chunk" if stream else "chat.completion") if chat else "text_completion"
        name = f"{'chat' * chat}cmpl-{os.urandom(12).hex()}"
        self._head: dict[str, Any] = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        if counts:
            self._head["usage"] = None
        self._chat = chat

    def opening(self) -> bytes:
        return self._chunk(0, {"delta": {"role": "assistant", "content": ""}}, None) if self._chat else b""

    def piece(self, index: int, text: str, reason: str | None = None) -> bytes:
        return self._chunk(
            index, {"delta": {"content": text} if text else {}} if self._chat else {"text": text}, reason
        )

    def totals(self, results: Sequence[Generation]) -> bytes:
        return event(self._head | {"choices": [], "usage": _usage(results)})

    def whole(self, results: Sequence[Generation]) -> bytes:
        choices = [
            {"index": index, "logprobs": None, "finish_reason": result.finish_reason}
            | ({"message": {"role": "assistant", "content": result.text}} if self._chat else {"text": result.text})
            for index, result in enumerate(results)
        ]
        return to_json(self._head | {"choices": choices, "usage": _usage(results)})

    def _chunk(self, index: int, content: dict[str, Any], reason: str | None) -> bytes:
        return event(self._head | {"choices": [{"index": index, **content, "logprobs": None, "finish_reason": reason}]})


def _usage(results: Sequence[Generation]) -> dict[str, object]:
    read, written = sum(len(r.prompt_ids) for r in results), sum(len(r.token_ids) for r in results)
    cached = {"cached_tokens": sum(result.reused_tokens for result in results)}
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {**counts, "prompt_tokens_details": cached}


async def complete(call: Call, body: Body, *, chat: bool) -> bytes:
    """Answer a conversation, or continue each prompt."""
    served, most = call.model(body, "chat" if chat else "generate"), call.state.settings.max_inputs
    options, stream, extras = prompts.options(body, chat=chat), body.flag("stream"), body.section("stream_options")
    extras.allow(("include_usage",), {"include_obfuscation": [False]})
    counts = extras.flag("include_usage")
    if counts and not stream:
        raise invalid("stream_options", "stream_options applies only when stream is true")
    items = [prompts.messages(body, most)] if chat else body.inputs("prompt", min(most, served.max_queue))
    call.note(len(items), items[0][-1]["content"] if chat else items[0])
    formatter, outputs = _Formatter(served.name, chat=chat, stream=stream, counts=counts), _OutputQueue()
    with served.admit(len(items)) as instance:
        generator = instance.generator()

        def prepare() -> list[Reply]:
            choices = generator.defaults.choose(options)
            return [
                generator.prepare(
                    item,
                    choices,
                    partial(outputs.put_end, index),
                    partial(outputs.put_text, index) if stream else None,
                    index,
                )
                for index, item in enumerate(items)
            ]

        threads = _SLOW_LANE if body.nbytes > _LARGE_BYTES else None
        replies = await asyncio.get_running_loop().run_in_executor(threads, prepare)
        generator.submit(replies)
        try:
            results, last = await _collect(call, served, outputs, len(replies), formatter if stream else None)
        except BaseException:
            generator.cancel(replies)
            raise
        finally:
            call.entry.input_tokens = read = sum(len(reply.prompt_ids) for reply in replies)
            call.entry.output_tokens = sum(len(reply.request.tokens) for reply in replies) - read
    call.entry.first_token_seconds = min(result.first_token_seconds for result in results)
    if not stream:
        return formatter.whole(results)
    await call.begin_stream()
    return last + (formatter.totals(results) if counts else b"") + b"data: [DONE]\n\n"


async def _collect(
    call: Call, served: ServedModel, outputs: _OutputQueue, count: int, formatter: _Formatter | None
) -> tuple[list[Generation], bytes]:
    """The replies, and the events that are still to be sent. With a `formatter`, the earlier events are streamed."""
    results: dict[int, Generation] = {}
    events, pause = [formatter.opening()] if formatter else [], 0.0
    while True:
        texts: dict[int, list[str]] = {}
        ended = []
        for index, item in await outputs.take(pause):
            if isinstance(item, str):
                texts.setdefault(index, []).append(item)
            else:
                results[index] = item.result()
                ended.append(index)
        if formatter:
            events += [formatter.piece(index, "".join(pieces)) for index, pieces in texts.items()]
            events += [formatter.piece(index, "", results[index].finish_reason) for index in ended]
        if len(results) == count:
            return [results[index] for index in range(count)], b"".join(events)
        if formatter:
            await call.stream(b"".join(events))
            events, pause = [], min(max(_LEAST_PAUSE, served.held * _PAUSE_EACH), _MOST_PAUSE)
