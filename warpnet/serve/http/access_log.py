"""A line on standard error for each HTTP request. It holds no text of a body, no query string and no key."""

import sys
import time
from datetime import datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpnet.serve.metrics import LogEntry

_PATH_CHARACTERS = 200


class AccessLog:
    """ASGI middleware. A route that runs a model leaves its `LogEntry` in the scope, under "log_entry"."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        plain = LogEntry("", status=500)

        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                plain.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            line = _line(scope, scope.get("log_entry", plain), time.perf_counter() - started)
            print(line, file=sys.stderr, flush=True)


def _line(scope: Scope, entry: LogEntry, seconds: float) -> str:
    when = datetime.now().astimezone().isoformat(timespec="milliseconds")
    client = scope["client"][0] if scope.get("client") else "-"
    path = quote(scope["path"][:_PATH_CHARACTERS])  # so that a client cannot write control characters into the log
    line = f"{when} {client} {scope['method']} {path} {entry.status} {1000 * seconds:.1f}ms"
    if entry.model:
        line += f' model="{entry.model}" tokens_in={entry.input_tokens} tokens_out={entry.output_tokens}'
    if entry.code:
        line += f" code={entry.code}"
    return line
