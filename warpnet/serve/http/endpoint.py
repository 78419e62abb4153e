"""The life of one request to a model: its body, its answer, and the watch for a client that leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import orjson
from starlette.types import Receive, Scope, Send

from warpnet.serve.api.body import Body, shown
from warpnet.serve.errors import ApiError, Headers, invalid, to_api_error
from warpnet.serve.metrics import CLIENT_CLOSED, LOG_CHARACTERS, LogEntry, Metrics
from warpnet.serve.runtime.served import ServedModel
from warpnet.serve.settings import Settings

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class AppState(NamedTuple):
    """What every request shares."""

    settings: Settings
    models: Mapping[str, ServedModel]
    metrics: Metrics

    def find(self, name: str) -> ServedModel:
        """A name is only ever looked up among those that the operator gave."""
        if name not in self.models:
            message = f"there is no model {shown(name)} here; choose from {', '.join(self.models)}"
            raise ApiError(404, "model_not_found", message, "model")
        return self.models[name]


class ClientDisconnect(Exception):
    """The connection closed before the body was whole."""


def to_json(value: object) -> bytes:
    """Arrays become lists, with the fewest digits that give the same float32."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def event(value: object) -> bytes:
    """One server-sent event."""
    return b"data: " + orjson.dumps(value) + b"\n\n"


async def respond(send: Send, data: bytes, status: int = 200, headers: Headers | None = None) -> None:
    """Send a whole JSON response."""
    usual = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": status, "headers": usual + (headers or [])})
    await send({"type": "http.response.body", "body": data})


async def read_body(scope: Scope, receive: Receive, settings: Settings) -> Body:
    """The request's JSON, within the limits of size and time."""
    size = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
    parts, read, more = [], 0, True
    deadline = time.monotonic() + settings.body_timeout
    while more and max(size, read) <= settings.max_body:
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise ApiError(408, "body_timeout", f"the body took over {settings.body_timeout} s to arrive") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        read, more = read + len(parts[-1]), message.get("more_body", False)
    if max(size, read) > settings.max_body:
        raise ApiError(413, "body_too_large", f"the body is over this server's limit of {settings.max_body:,} bytes")
    return Body.parse(b"".join(parts))


class Call:
    """What a handler gets. It returns the response's JSON, or the last events of a stream that it has begun."""

    def __init__(self, state: AppState, entry: LogEntry, send: Send) -> None:
        self.state, self.entry, self._send = state, entry, send
        self._streaming = False

    def model(self, body: Body, task: str) -> ServedModel:
        """The model that the body names, or else the only one for `task`."""
        if "model" in body.values:
            served = self.state.find(body.text("model"))
        else:
            able = [served for served in self.state.models.values() if task in served.instance.tasks]
            if len(able) != 1:
                raise invalid("model", f"model is missing; choose from {', '.join(self.state.models)}")
            served = able[0]
        self.entry.model = served.name
        if task not in (tasks := served.instance.tasks):
            raise ApiError(400, "unsupported", f"{served.name} cannot {task}; it can {', '.join(tasks)}", "model")
        return served

    def note(self, inputs: int, sample: object) -> None:
        """Tell the log what was asked."""
        self.entry.inputs = inputs
        if self.state.metrics.keeps_text:
            self.entry.text = sample[:LOG_CHARACTERS] if isinstance(sample, str) else shown(sample)

    async def begin_stream(self) -> None:
        """Commit the response to status 200 and to events, unless that is done."""
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def stream(self, events: bytes, *, more: bool = True) -> None:
        """Send events."""
        await self.begin_stream()
        await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def finish(self, data: bytes, status: int = 200, headers: Headers | None = None) -> None:
        """End the response."""
        await (self.stream(data, more=False) if self._streaming else respond(self._send, data, status, headers))

    async def refuse(self, refusal: ApiError) -> None:
        """End the response with an error, which is an event if a stream has begun."""
        self.entry.status, self.entry.code = refusal.status, refusal.code
        await self.finish((event if self._streaming else to_json)(refusal.body), refusal.status, refusal.headers)


Handler = Callable[[Call, Body], Awaitable[bytes]]


class Endpoint:
    """A handler as an ASGI application. The handler is cancelled if its client leaves."""

    def __init__(self, state: AppState, route: str, handler: Handler) -> None:
        self._state, self._route, self._handler = state, route, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, entry = time.perf_counter(), LogEntry(self._route)
        call = Call(self._state, entry, send)
        try:
            body = await read_body(scope, receive, self._state.settings)
            await call.finish(await _unless_left(self._handler(call, body), receive))
        except ClientDisconnect:
            entry.status, entry.code = CLIENT_CLOSED, "client_left"
        except asyncio.CancelledError:  # by uvicorn, which will wait no longer
            await call.refuse(ApiError(503, "stopping", "the server stopped before this request was finished"))
        except Exception as error:
            await call.refuse(to_api_error(error))
            error.__traceback__ = None  # its frames hold it, and the body with it, until a collection
        finally:
            entry.seconds = time.perf_counter() - started
            self._state.metrics.add(entry)


async def _unless_left(work: Awaitable[bytes], receive: Receive) -> bytes:
    task, left = asyncio.current_task(), False
    assert task

    async def watch() -> None:
        nonlocal left
        await receive()  # after the body, the only message is the disconnection
        left = True
        task.cancel()

    watcher = asyncio.ensure_future(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if left:
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
