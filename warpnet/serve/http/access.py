"""Who may talk to the server: the key, and the rules that keep other sites' pages out."""

import base64
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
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
        self._app, self._metrics, settings = app, state.metrics, state.settings
        self._key = settings.api_key.encode() if settings.api_key else None
        self._protocol = b"key." + base64.urlsafe_b64encode(self._key or b"").rstrip(b"=")
        self._allowed = settings.allow_host
        self._names = {"localhost", "127.0.0.1", settings.host.lower(), *settings.allow_host}
        self._private = is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        if refusal is None:
            return await self._app(scope, receive, send)
        self._metrics.add(LogEntry("", status=refusal.status, code=refusal.code))
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        await send_json(send, to_json(refusal.body), refusal.status, refusal.headers)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if scope["type"] == "http" and scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_PATHS:
            return None
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin is not None and not self._is_own(origin.lower(), host):
            return ApiError(403, "foreign_origin", "pages from other origins may not use this server")
        if self._key:
            if not self._has_key(self._key, headers, scope):
                return ApiError(401, "invalid_api_key", "send the server's key as 'Authorization: Bearer KEY'")
        elif (self._private or origin is not None) and not self._is_known(_name(host)):
            # A page is of the same origin if its owner points its DNS name at this address.
            return ApiError(
                403, "unknown_host", "to be called by this name, the server needs --allow-host or --api-key"
            )
        return None

    def _is_own(self, origin: str, host: str) -> bool:
        """A proxy may replace Host, so an allowed name is taken on trust, though only at its scheme's usual port."""
        scheme, _, place = origin.partition("://")
        return scheme in ("http", "https") and (place == host or place in self._allowed)

    def _is_known(self, name: str) -> bool:
        return not name or name in self._names or _is_address(name)

    def _has_key(self, key: bytes, headers: Headers, scope: Scope) -> bool:
        """A browser cannot set a WebSocket's headers, so there the key may come as a subprotocol."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), key):
            return True
        return any(hmac.compare_digest(offer.encode(), self._protocol) for offer in scope.get("subprotocols", ()))


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")
