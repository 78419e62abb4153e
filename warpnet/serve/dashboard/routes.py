"""The page, the WebSocket that feeds it, and its controls."""

import asyncio
import base64
import hashlib
import time
from contextlib import suppress
from importlib import resources
from typing import Any

from fastapi import Request, Response, WebSocket, WebSocketDisconnect

from warpnet import __version__
from warpnet.errors import WarpNetError
from warpnet.serve.dashboard import hardware, profiling
from warpnet.serve.dashboard.bodies import LogTextRequest, MoveRequest, NamedModel, ProfileRequest
from warpnet.serve.dashboard.monitor import Monitor
from warpnet.serve.errors import ApiError
from warpnet.serve.http.wire import json_response, parse_object, read_body, to_json
from warpnet.serve.state import AppState

_SCRIPTS = ("common", "charts", "trial", "kernels", "main", "link")


def _assemble() -> tuple[str, dict[str, str]]:
    """One file that holds no data, and a policy that runs only its own script and lets it reach only this server."""
    folder = resources.files("warpnet.serve.dashboard") / "page"
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style = (folder / "style.css").read_text("utf-8")
    page = (folder / "index.html").read_text("utf-8").replace("/* style */", style).replace("/* script */", script)
    digests = [base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (script, style)]
    policy = (
        f"default-src 'none'; script-src 'sha256-{digests[0]}'; style-src 'sha256-{digests[1]}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return page, {"content-security-policy": policy, "x-content-type-options": "nosniff", "cache-control": "no-cache"}


class Dashboard:
    """Each public method is a route. The socket only tells; every control is a POST."""

    def __init__(self, state: AppState, monitor: Monitor) -> None:
        self._state, self._monitor, self._started = state, monitor, time.time()
        self._page, self._headers = _assemble()
        self._devices = hardware.devices()
        self._profile: dict[str, Any] | None = None
        self._profiling = asyncio.Lock()

    async def page(self) -> Response:
        """The page."""
        return Response(self._page, headers=self._headers, media_type="text/html")

    async def feed(self, socket: WebSocket) -> None:
        """Send the history, then each change."""
        await socket.accept("warpnet" if "warpnet" in socket.scope["subprotocols"] else None)
        telling = asyncio.ensure_future(self._tell(socket))
        try:
            while (await socket.receive())["type"] != "websocket.disconnect":
                pass
        finally:
            telling.cancel()

    async def move(self, request: Request) -> Response:
        """Put a model on another device, and answer when it has left the first."""
        body = MoveRequest.read(await self._json(request), self._devices)
        served = self._state.find(body.model)
        asyncio.get_running_loop().call_soon(self._monitor.announce)
        try:
            await served.move(body.device)
        except ApiError:
            raise
        except WarpNetError as error:
            message = f"{served.name} stays on {served.instance.model.device}: {error}"
            raise ApiError(422, "cannot_move", message, "device") from None
        finally:
            self._monitor.announce()
        return json_response(served.describe())

    async def profile(self, request: Request) -> Response:
        """Profile a model, and show the result on every open page."""
        values = await self._json(request)
        served = self._state.find(NamedModel.read({"model": values.get("model")}).model)
        body = ProfileRequest.read(values, served.instance.model)
        if self._profiling.locked():
            raise ApiError(409, "already_profiling", "another profile is being taken; wait for that")
        async with self._profiling:
            with served.admit() as instance:
                self._profile = await asyncio.to_thread(profiling.measure, instance.model, body)
        self._monitor.announce()
        return json_response(self._profile)

    async def log_text(self, request: Request) -> Response:
        """Switch users' text in the log on or off."""
        body = LogTextRequest.read(await self._json(request))
        self._state.metrics.keep_text(body.enabled)
        self._monitor.announce()
        return json_response({"enabled": self._state.metrics.keeps_text})

    async def _json(self, request: Request) -> dict[str, Any]:
        return parse_object(await read_body(request.scope, request.receive, self._state.settings))

    async def _tell(self, socket: WebSocket) -> None:
        """A slow reader misses nothing that is still kept, and nothing piles up for it."""
        state, last_sample, last_entry, last_profile = self._state, 0, 0, None
        with suppress(WebSocketDisconnect, RuntimeError):
            while True:
                changed = self._monitor.changed
                samples = [sample for sample in self._monitor.samples if sample["number"] > last_sample]
                entries = [entry for entry in state.metrics.log if entry.number > last_entry]
                last_sample = samples[-1]["number"] if samples else last_sample
                last_entry = entries[-1].number if entries else last_entry
                message = {
                    **{"version": __version__, "uptime": time.time() - self._started, "devices": self._devices},
                    **{
                        "models": [served.describe() for served in state.models.values()],
                        "logs_text": state.metrics.keeps_text,
                    },
                    **{"samples": samples, "entries": entries},
                    "profile": None if self._profile is last_profile else self._profile,
                }
                last_profile = self._profile
                await socket.send_text(to_json(message).decode())
                await changed.wait()
