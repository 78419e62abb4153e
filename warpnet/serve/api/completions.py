"""`/v1/completions`, `/v1/chat/completions` and `/v1/responses`, which differ only in their bodies and formats."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from warpnet.serve.api.choices import Choice, Reasoning
from warpnet.serve.api.completion_bodies import ChatRequest, CompletionRequest, GenerationRequest
from warpnet.serve.api.completion_format import ChatFormat, Format, TextFormat
from warpnet.serve.api.inputs import max_prompts
from warpnet.serve.api.responses_bodies import ResponsesRequest
from warpnet.serve.api.responses_format import ResponsesFormat
from warpnet.serve.errors import ApiError
from warpnet.serve.http.endpoint import Call
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.settings import Settings
from warpnet.tasks.generate.options import Choices
from warpnet.tasks.generate.replies import Reply
from warpnet.tasks.generation import Delta

# Sending an event holds the GIL, which the engine needs, for about 50 µs, and a GPU writes tens of thousands of tokens
# a second. So a stream joins its text for an interval, in seconds, that grows with the number of requests.
_MIN_INTERVAL = 0.025
_INTERVAL_PER_REQUEST = 0.001
_MAX_INTERVAL = 0.1
_MAX_PROMPT_LOGPROBS = 2_000_000  # in one response; each takes a few hundred bytes until that is written

_Output = tuple[Choice, Delta | str | None, int]
"""More of a reply (a str if it is undivided, which is quicker), or None for its end, and its sequence's length."""


class _OutputQueue:
    """Carries outputs from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._items: deque[_Output] = deque()
        self._wake_on_text = False

    def put_delta(self, choice: Choice, delta: Delta | str) -> None:
        self._items.append((choice, delta, len(choice.reply.request.tokens)))
        if self._wake_on_text:
            self._wake_on_text = False
            self._wake()

    def put_end(self, choice: Choice, reply: Reply) -> None:
        self._items.append((choice, None, len(reply.request.tokens)))
        self._wake()

    async def take(self, interval: float) -> list[_Output]:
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
    count = len(prompts) * body.samples
    if count > (most := max_prompts(call)):
        message = f"this asks for {count:,} replies and this server takes {most:,}; send several requests"
        raise ApiError(400, "too_many_inputs", message, "n")
    outputs, instance = _OutputQueue(), call.admit(count)
    generator, settings = instance.generator(), call.state.settings
    prepare = partial(_prepare, instance, settings, body, prompts, outputs)
    choices = await instance.in_thread(prepare, call.body_bytes, compiles=body.is_structured)
    replies = [choice.reply for choice in choices]
    generator.submit(replies)  # in one call, so that they are one caller's, and share a prompt's pages
    try:
        last_events = await _collect(call, body, outputs, count, writer)
    except BaseException:
        generator.cancel(replies)
        raise
    finally:
        call.entry.input_tokens = sum(len(reply.prompt_ids) for reply in replies[:: body.samples])
        call.entry.output_tokens = sum(len(reply.request.tokens) - len(reply.prompt_ids) for reply in replies)
    call.entry.first_token_seconds = min(choice.result.first_token_seconds for choice in choices)
    if not body.stream:
        return await _write(body, partial(writer.whole, choices))
    await call.begin_stream()
    return last_events + await _write(body, partial(writer.closing, choices))


def _prepare(
    instance: Instance, settings: Settings, body: GenerationRequest, prompts: list[Any], outputs: _OutputQueue
) -> list[Choice]:
    """The choices, with each prompt's samples side by side."""
    generator, options = instance.generator(), _choose_options(instance, settings, body)
    read = [generator.read(prompt, options, index) for index, prompt in enumerate(prompts)]
    if body.echoes and body.alternatives is not None:
        _limit_logprobs(sum(len(prompt.ids) for prompt in read) * body.samples * (body.alternatives + 1))
    reasoning = body.reasoning_place(settings.separate_reasoning)
    choices: list[Choice] = []
    for index, (given, prompt) in enumerate(zip(prompts, read, strict=True)):
        echo = None if not body.echoes else given if isinstance(given, str) else instance.model.decode(given)
        for sample in range(body.samples):
            choice = Choice(len(choices), generator, reasoning, echo)
            on_text = on_delta = None
            if body.stream and reasoning is Reasoning.IN_CONTENT:
                on_text = partial(outputs.put_delta, choice)
            elif body.stream:
                on_delta = partial(outputs.put_delta, choice)
            on_done = partial(outputs.put_end, choice)
            choice.reply = generator.prepare(prompt, options.for_sample(sample), on_done, on_text, index, on_delta)
            choices.append(choice)
    return choices


def _choose_options(instance: Instance, settings: Settings, body: GenerationRequest) -> Choices:
    """`generate` has no options for scoring a prompt, or for a reply of no tokens, so those are set afterwards."""
    options = body.generate_options()
    length = options["max_new_tokens"]
    if length is None and settings.default_max_tokens:
        length = max(settings.default_max_tokens, body.min_tokens or 0)
    chosen = instance.generator().defaults.choose(options | {"max_new_tokens": length or None})
    return chosen._replace(scores_prompt=body.echoes, max_new_tokens=0 if length == 0 else chosen.max_new_tokens)


def _limit_logprobs(count: int) -> None:
    if count > _MAX_PROMPT_LOGPROBS:
        amounts = f"{count:,} log-probabilities of prompts and this server gives {_MAX_PROMPT_LOGPROBS:,}"
        raise ApiError(400, "too_many_inputs", f"this asks for {amounts}; send several requests", "logprobs")


async def _write(body: GenerationRequest, write: Callable[[], bytes]) -> bytes:
    """Log-probabilities can take long enough to write that other streams would notice."""
    return write() if body.alternatives is None else await asyncio.to_thread(write)


async def _collect(call: Call, body: GenerationRequest, outputs: _OutputQueue, count: int, writer: Format) -> bytes:
    """Wait for `count` choices to finish. If the request is for a stream, send all but the last events.

    Nothing is sent before the first text, so an error until then still gets its own status.
    """
    events = writer.opening() if body.stream else b""
    interval = 0.0
    while True:
        deltas: dict[Choice, list[Any]] = {}
        ended = []
        for choice, delta, length in await outputs.take(interval):
            choice.length = length
            if delta is None:
                choice.finish()
                ended.append(choice)
            else:
                deltas.setdefault(choice, []).append(delta)
        count -= len(ended)
        if body.stream:
            events += await _write(body, partial(_events, writer, deltas, ended))
        if not count:
            return events
        if body.stream:
            await call.stream(events)
            events = b""
            interval = min(max(_MIN_INTERVAL, call.served.held * _INTERVAL_PER_REQUEST), _MAX_INTERVAL)


def _events(writer: Format, deltas: dict[Choice, list[Any]], ended: list[Choice]) -> bytes:
    pieces = [writer.piece(choice, choice.shown(new)) for choice, new in deltas.items()]
    return b"".join([*pieces, *map(writer.end, ended)])
