"""JSON to and from ASGI messages."""

import asyncio
import time
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warpnet.serve.errors import ApiError, Headers, shown
from warpnet.serve.settings import Settings

JSON = b"application/json"
_WRITE_BUFFER_BYTES = 1 << 16  # above this, asyncio and uvloop count a connection's buffer as full


def to_json(value: object) -> bytes:
    """Arrays become lists, with the fewest digits that give the same float32."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def event(value: object) -> bytes:
    """One server-sent event."""
    return b"data: " + orjson.dumps(value) + b"\n\n"


def json_response(value: object) -> Response:
    """A 200, for a route that runs no model."""
    return Response(to_json(value), media_type="application/json")


async def send_json(
    send: Send, data: bytes, status: int = 200, headers: Headers | None = None, content_type: bytes = JSON
) -> None:
    """Send a whole response. If it is large, return only when the client has read nearly all of it."""
    usual = [(b"content-type", content_type), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": status, "headers": usual + (headers or [])})
    large = len(data) > _WRITE_BUFFER_BYTES
    await send({"type": "http.response.body", "body": data, "more_body": large})
    if large:
        await send({"type": "http.response.body"})  # uvicorn waits for a full buffer to drain before the next message


async def read_body(scope: Scope, receive: Receive, settings: Settings) -> bytes:
    """The request's body, within the limits of size and time."""
    declared = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
    deadline = time.monotonic() + settings.body_timeout
    parts = []
    received = 0
    while max(declared, received) <= settings.max_body:
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise ApiError(408, "body_timeout", f"the body took over {settings.body_timeout} s to arrive") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        received += len(parts[-1])
        if not message.get("more_body") and received <= settings.max_body:
            return b"".join(parts)
    raise ApiError(413, "body_too_large", f"the body is over this server's limit of {settings.max_body:,} bytes")


def parse_object(data: bytes) -> dict[str, Any]:
    """A JSON object. The parser refuses NaN, invalid UTF-8 and lone surrogates."""
    try:
        values = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, "invalid_json", f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ApiError(400, "invalid_json", f"the body must be a JSON object, got {shown(values)}")
    return values
