"""`/v1/completions`, `/v1/chat/completions` and `/v1/responses`, which differ only in their bodies and formats."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from warpnet.serve.api.choices import Choice, Reasoning
from warpnet.serve.api.completion_bodies import ChatRequest, CompletionRequest, GenerationRequest
from warpnet.serve.api.completion_format import ChatFormat, Format, TextFormat
from warpnet.serve.api.responses_bodies import ResponsesRequest
from warpnet.serve.api.responses_format import ResponsesFormat
from warpnet.serve.http.endpoint import Call
from warpnet.tasks.generate.replies import Reply
from warpnet.tasks.generation import Delta

# Sending an event holds the GIL, which the engine needs, for about 50 µs, and a GPU writes tens of thousands of tokens
# a second. So a stream joins its text for an interval, in seconds, that grows with the number of requests.
_MIN_INTERVAL = 0.025
_INTERVAL_PER_REQUEST = 0.001
_MAX_INTERVAL = 0.1


class _OutputQueue:
    """Carries each choice's deltas, and then None for its end, from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._items: deque[tuple[Choice, Delta | None]] = deque()
        self._wake_on_text = False

    def put_text(self, choice: Choice, piece: str) -> None:
        self.put_delta(choice, Delta(piece))

    def put_delta(self, choice: Choice, delta: Delta) -> None:
        self._items.append((choice, delta))
        if self._wake_on_text:
            self._wake_on_text = False
            self._wake()

    def put_end(self, choice: Choice, _: Reply) -> None:
        self._items.append((choice, None))
        self._wake()

    async def take(self, interval: float) -> list[tuple[Choice, Delta | None]]:
        """All that has come, once there is something and either `interval` has passed or a reply has ended."""
        if interval:
            timer = self._loop.call_later(interval, self._ready.set)
            await self._ready.wait()
            timer.cancel()
        while True:
            self._ready.clear()
            self._wake_on_text = True  # set before looking, or text that came just after the look would wake no one
            if self._items:
                self._wake_on_text = False
                return [self._items.popleft() for _ in range(len(self._items))]
            await self._ready.wait()

    def _wake(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._ready.set)


async def chat(call: Call, body: ChatRequest) -> bytes:
    """Answer a conversation."""
    messages = [message.for_template() for message in body.messages]
    call.log_inputs(1, messages[-1]["content"])
    return await _generate(call, body, [messages], ChatFormat(call.served.name, body))


async def respond(call: Call, body: ResponsesRequest) -> bytes:
    """Answer a conversation, in the form of OpenAI's Responses API."""
    messages = body.template_messages()
    call.log_inputs(1, messages[-1]["content"])
    return await _generate(call, body, [messages], ResponsesFormat(call.served.name, body))


async def complete(call: Call, body: CompletionRequest) -> bytes:
    """Continue each prompt."""
    call.log_inputs(len(body.prompt), body.prompt[0])
    return await _generate(call, body, body.prompt, TextFormat(call.served.name, body))


async def _generate(call: Call, body: GenerationRequest, prompts: list[Any], writer: Format) -> bytes:
    call.error_event = writer.failure
    options = body.generate_options()
    if options["max_new_tokens"] is None:
        options["max_new_tokens"] = call.state.settings.default_max_tokens
    outputs = _OutputQueue()
    instance = call.admit(len(prompts))
    generator = instance.generator()
    reasoning = body.reasoning_place(call.state.settings.separate_reasoning)
    streams_text = body.stream and reasoning is Reasoning.IN_CONTENT
    streams_deltas = body.stream and not streams_text
    choices = [Choice(index, reasoning, instance.require_tokenizer()) for index in range(len(prompts))]

    def prepare() -> list[Reply]:
        checked = generator.defaults.choose(options)
        for choice, prompt in zip(choices, prompts, strict=True):
            on_text = partial(outputs.put_text, choice) if streams_text else None
            on_delta = partial(outputs.put_delta, choice) if streams_deltas else None
            on_done = partial(outputs.put_end, choice)
            choice.reply = generator.prepare(prompt, checked, on_done, on_text, choice.index, on_delta)
        return [choice.reply for choice in choices]

    replies = await instance.in_thread(prepare, call.body_bytes)
    generator.submit(replies)  # in one call, so that the engine treats them as one caller's
    try:
        last_events = await _collect(call, outputs, len(choices), writer if body.stream else None)
    except BaseException:
        generator.cancel(replies)
        raise
    finally:
        call.entry.input_tokens = sum(len(reply.prompt_ids) for reply in replies)
        call.entry.output_tokens = sum(len(reply.request.tokens) for reply in replies) - call.entry.input_tokens
    call.entry.first_token_seconds = min(choice.result.first_token_seconds for choice in choices)
    if not body.stream:
        return writer.whole(choices)
    await call.begin_stream()
    return last_events + writer.closing(choices)


async def _collect(call: Call, outputs: _OutputQueue, count: int, writer: Format | None) -> bytes:
    """Wait for `count` choices to finish. With a `writer`, stream them, and return the last events unsent.

    Nothing is sent before the first text, so an error until then still gets its own status.
    """
    events = [writer.opening()] if writer else []
    interval = 0.0
    while True:
        deltas: dict[Choice, list[Delta]] = {}
        ended = []
        for choice, delta in await outputs.take(interval):
            if delta is None:
                choice.finish()
                ended.append(choice)
            else:
                deltas.setdefault(choice, []).append(delta)
        count -= len(ended)
        if writer:
            events += [writer.piece(choice, choice.shown(new)) for choice, new in deltas.items()]
            events += map(writer.end, ended)
        if not count:
            return b"".join(events)
        if writer:
            await call.stream(b"".join(events))
            events = []
            interval = min(max(_MIN_INTERVAL, call.served.held * _INTERVAL_PER_REQUEST), _MAX_INTERVAL)
