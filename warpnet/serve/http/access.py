"""Who may talk to the server: the key, and the rules that keep other sites' pages out."""

import base64
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from warpnet.serve.errors import ApiError
from warpnet.serve.http.wire import send_json, to_json
from warpnet.serve.metrics import LogEntry
from warpnet.serve.state import AppState

_OPEN_PATHS = ("/", "/health")


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the address."""
    return host == "localhost" or (_is_address(host) and ipaddress.ip_address(host).is_loopback)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class AccessControl:
    """ASGI middleware. It leaves `receive` alone, so that handlers still see a client leave."""

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        settings = state.settings
        self._app = app
        self._metrics = state.metrics
        self._key = settings.api_key.encode() if settings.api_key else None
        self._key_subprotocol = b"key." + base64.urlsafe_b64encode(self._key or b"").rstrip(b"=")
        self._allowed_hosts = settings.allow_host
        self._allowed_origins = settings.allow_origin
        self._known_names = {"localhost", "127.0.0.1", settings.host.lower(), *settings.allow_host}
        self._on_loopback = is_loopback(settings.host)
        self._with_cors = CORSMiddleware(
            self._check,
            allow_origins=settings.allow_origin,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("retry-after", "x-should-retry"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._allows_cross_origin(scope):
            await self._with_cors(scope, receive, send)
        else:
            await self._check(scope, receive, send)

    def _allows_cross_origin(self, scope: Scope) -> bool:
        """--allow-origin opens the API alone: the dashboard's routes show users' text and control the server."""
        if not self._allowed_origins or scope["path"].startswith("/dashboard/"):
            return False
        return "*" in self._allowed_origins or Headers(scope=scope).get("origin") in self._allowed_origins

    async def _check(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._denial(scope)
        if error is None:
            return await self._app(scope, receive, send)
        self._metrics.add(LogEntry("", status=error.status, code=error.code))
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        await send_json(send, to_json(error.body), error.status, error.headers)

    def _denial(self, scope: Scope) -> ApiError | None:
        if scope["type"] == "http" and scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_PATHS:
            return None
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        if origin is not None and not self._is_own(origin.lower(), host) and not self._allows_cross_origin(scope):
            return ApiError(403, "foreign_origin", "pages from other origins may not use this server")
        if self._key:
            if not self._has_key(self._key, headers, scope):
                return ApiError(401, "invalid_api_key", "send the server's key as 'Authorization: Bearer KEY'")
        elif (self._on_loopback or origin is not None) and not self._is_known(_name(host)):
            # DNS rebinding: a site that points its own name at this address would pass as the same origin.
            message = "to be called by this name, the server needs --allow-host or --api-key"
            return ApiError(403, "unknown_host", message)
        return None

    def _is_own(self, origin: str, host: str) -> bool:
        """A proxy may replace Host, so an allowed name is taken on trust, though only at its scheme's usual port."""
        scheme, _, place = origin.partition("://")
        return scheme in ("http", "https") and (place == host or place in self._allowed_hosts)

    def _is_known(self, name: str) -> bool:
        return not name or name in self._known_names or _is_address(name)

    def _has_key(self, key: bytes, headers: Headers, scope: Scope) -> bool:
        """A browser cannot set a WebSocket's headers, so there the key may come as a subprotocol."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), key):
            return True
        offers = scope.get("subprotocols", ())
        return any(hmac.compare_digest(offer.encode(), self._key_subprotocol) for offer in offers)


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")
