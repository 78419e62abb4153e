"""The life of one request to a model: its body, its place in the queue, its response, and a client that disconnects."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from warpnet.serve.errors import ApiError, Headers, invalid, shown, to_api_error
from warpnet.serve.http.schema import OptionalText, Schema
from warpnet.serve.http.upload import read_form
from warpnet.serve.http.wire import JSON, parse_object, read_body, send_json, to_json
from warpnet.serve.metrics import CLIENT_CLOSED, LOG_CHARACTERS, LogEntry
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.runtime.served import ServedModel
from warpnet.serve.state import AppState

_NO_NAME = ("dummy", "tgi")  # what huggingface_hub's client sends as the model when it has only a base URL
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Call:
    """A handler's view of its request."""

    served: ServedModel
    """The model that the request is for."""
    body_bytes: int
    content_type = JSON
    """Of a whole response that is no error."""
    error_event: Callable[[ApiError], bytes]
    """How a stream reports an error. A handler that streams sets it."""

    def __init__(self, state: AppState, entry: LogEntry, send: Send, cleanup: ExitStack) -> None:
        self.state = state
        self.entry = entry
        self._send = send
        self._cleanup = cleanup
        self._streaming = False
        self._finishing = False

    def admit(self, sequences: int = 1) -> Instance:
        """Take places in the model's queue, or raise a 429. They are held until the response has been written."""
        return self._cleanup.enter_context(self.served.admit(sequences))

    def log_inputs(self, count: int, sample: object) -> None:
        """Record how many inputs there are and, if the log keeps text, the start of one."""
        self.entry.inputs = count
        if self.state.metrics.keeps_text:
            self.entry.text = sample[:LOG_CHARACTERS] if isinstance(sample, str) else shown(sample)

    async def begin_stream(self) -> None:
        """Send status 200 and the headers of an event stream, unless that is done."""
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def stream(self, events: bytes, *, more: bool = True) -> None:
        """Send events."""
        await self.begin_stream()
        await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def finish(self, data: bytes, status: int = 200, headers: Headers | None = None) -> None:
        """End the response."""
        self._finishing = True
        if self._streaming:
            await self.stream(data, more=False)
        else:
            await send_json(self._send, data, status, headers, self.content_type if status == 200 else JSON)

    async def fail(self, error: ApiError) -> None:
        """End the response with an error, which is an event if a stream has begun."""
        self.entry.status = error.status
        self.entry.code = error.code
        if self._finishing and not self._streaming:
            return  # the headers and body of a 200 are on their way, and nothing can follow them
        data = self.error_event(error) if self._streaming else to_json(error.body)
        await self.finish(data, error.status, error.headers)


class Operation(NamedTuple):
    """A POST route that runs a model."""

    path: str
    task: str
    """What the model must be able to do."""
    body: type[Schema]
    handler: Callable[[Call, Any], Awaitable[bytes]]
    """Takes the checked body. Gives the response's JSON, or the last events of a stream that it has begun."""
    response: Any
    """The type of that JSON, for the OpenAPI document."""
    tei: bool = False
    """Whether it follows text-embeddings-inference, whose clients name no model."""
    form: bool = False
    """Whether its body is a form with a file, and not JSON."""


class _ModelField(Schema):
    """Read before the rest of a body, whose limits depend on the model."""

    model: OptionalText = None


class Endpoint:
    """An operation as an ASGI application. Its handler is cancelled if the client disconnects.

    With `dispatch`, the body decides which operation runs.
    """

    def __init__(
        self, state: AppState, operation: Operation, dispatch: Callable[[dict[str, Any]], Operation] | None = None
    ) -> None:
        self._state = state
        self._operation = operation
        self._dispatch = dispatch

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        entry = scope["log_entry"] = LogEntry(self._operation.path)
        cleanup = ExitStack()
        call = Call(self._state, entry, send, cleanup)
        try:
            operation, body = await self._read(call, scope, receive, cleanup)
            await _cancel_on_disconnect(_answer(operation, call, body), receive)
        except ClientDisconnect:
            entry.status = CLIENT_CLOSED
            entry.code = "client_left"
        except asyncio.CancelledError:  # the grace period after a signal is over
            await call.fail(ApiError(503, "stopping", "the server stopped before this request was finished"))
        except Exception as error:
            await call.fail(to_api_error(error))
            error.__traceback__ = None  # a reference cycle through its frames would keep the body in memory
        finally:
            cleanup.close()
            entry.seconds = time.perf_counter() - started
            self._state.metrics.add(entry)

    async def _read(self, call: Call, scope: Scope, receive: Receive, cleanup: ExitStack) -> tuple[Operation, Schema]:
        """Read the body, choose the call's model, and validate the one against the other."""
        if self._operation.form:
            values = await read_form(scope, receive, self._state.settings, cleanup)
        else:
            data = await read_body(scope, receive, self._state.settings)
            values, call.body_bytes = parse_object(data), len(data)
        operation = self._dispatch(values) if self._dispatch else self._operation
        call.entry.route = operation.path
        call.served = served = self._choose_model(operation, values, scope["path_params"].get("name"))
        call.entry.model = served.name
        if not served.instance.can(operation.task):
            message = f"{served.name} cannot {operation.task}; it can {', '.join(served.instance.tasks)}"
            raise ApiError(400, "unsupported", message, "model")
        return operation, operation.body.read(values, call)

    def _choose_model(self, operation: Operation, values: dict[str, Any], in_path: str | None) -> ServedModel:
        in_body = values.get("model")
        if in_body is not None and type(in_body) is not str:
            _ModelField.read({"model": in_body})  # raises the error that any other field would
        if in_body in _NO_NAME and in_body not in self._state.models:
            in_body = None
        if in_path is not None:
            if in_body not in (None, in_path):
                raise invalid("model", f"the URL names the model {shown(in_path)} and the body {shown(in_body)}")
            return self._state.find(in_path)
        if in_body is not None:
            return self._state.find(in_body)
        able = [served for served in self._state.models.values() if served.instance.can(operation.task)]
        if operation.tei and len(able) > 1:
            able = [served for served in able if served.instance.tasks[0] == operation.task]
        if len(able) == 1:
            return able[0]
        cure = ", or use the base URL /models/NAME" if operation.tei else ""
        raise invalid("model", f"model is missing; choose from {', '.join(self._state.models)}{cure}")


async def _answer(operation: Operation, call: Call, body: Schema) -> None:
    await call.finish(await operation.handler(call, body))


async def _cancel_on_disconnect(work: Awaitable[None], receive: Receive) -> None:
    task = asyncio.current_task()
    assert task
    disconnected = False

    async def watch() -> None:
        nonlocal disconnected
        await receive()  # after the body, the only message is the disconnection
        disconnected = True
        task.cancel()

    watcher = asyncio.ensure_future(watch())
    try:
        await work
    except asyncio.CancelledError:
        if disconnected:
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
