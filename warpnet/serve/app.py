"""The ASGI application: every route, behind the access rules."""

import asyncio

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from warpnet.errors import WarpNetError
from warpnet.serve.api import openapi, tei
from warpnet.serve.api.routes import OPERATIONS, operation_at_root
from warpnet.serve.dashboard.monitor import Monitor
from warpnet.serve.dashboard.routes import Dashboard
from warpnet.serve.errors import ApiError, to_api_error
from warpnet.serve.http.access import AccessControl
from warpnet.serve.http.access_log import AccessLog
from warpnet.serve.http.endpoint import Endpoint
from warpnet.serve.http.wire import json_response, to_json
from warpnet.serve.metrics import CLIENT_CLOSED
from warpnet.serve.state import AppState

_MODEL_URL = "/models/{name:path}"  # a base URL for each model, since TEI's clients name none


def make_app(state: AppState, monitor: Monitor) -> ASGIApp:
    """The whole server but for its socket."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (HTTPException, WarpNetError, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    _add_model_routes(app, state)
    _add_status_routes(app, state)
    dashboard = Dashboard(state, monitor)
    app.add_api_route("/", dashboard.page, methods=["GET", "HEAD"])
    app.add_api_websocket_route("/dashboard/feed", dashboard.feed)
    app.add_api_route("/dashboard/move", dashboard.move, methods=["POST"])
    app.add_api_route("/dashboard/profile", dashboard.profile, methods=["POST"])
    app.add_api_route("/dashboard/log-text", dashboard.log_text, methods=["POST"])
    guarded = AccessControl(app, state)
    return AccessLog(guarded) if state.settings.access_log else guarded


def _add_model_routes(app: FastAPI, state: AppState) -> None:
    """They are plain ASGI, which spares each request the cost of FastAPI's own parsing."""
    endpoints = {operation.path: Endpoint(state, operation) for operation in OPERATIONS}
    # The longest first, or the "/v1" of "/v1/rerank" would be read as the end of a name.
    endpoints |= {_MODEL_URL + path: endpoints[path] for path in sorted(endpoints, key=len, reverse=True)}
    at_root = Endpoint(state, operation_at_root({}), operation_at_root)
    endpoints |= dict.fromkeys(("/", f"{_MODEL_URL}/", _MODEL_URL), at_root)
    app.router.routes += [Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()]


def _add_status_routes(app: FastAPI, state: AppState) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get(f"{_MODEL_URL}/health")
    async def model_health(name: str) -> Response:
        state.find(name)
        return await health()

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [served.describe() for served in state.models.values()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(state.find(name).describe())

    @app.get("/info")
    async def first_info() -> Response:
        encoders = [name for name, served in state.models.items() if not served.instance.model.can_generate]
        return await info(next(iter(encoders or state.models)))

    @app.get(f"{_MODEL_URL}/info")
    async def info(name: str) -> Response:
        return json_response(tei.info(state.find(name), state.settings))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    @app.get("/openapi.json")
    async def description() -> Response:
        return json_response(await asyncio.to_thread(openapi.document, bool(state.settings.api_key)))


async def _error_response(request: Request, failure: Exception) -> Response:
    if isinstance(failure, ClientDisconnect):
        return Response(status_code=CLIENT_CLOSED)
    if isinstance(failure, HTTPException):
        posts = ", ".join(operation.path for operation in OPERATIONS)
        message = f"there is no {request.method} {request.scope['path']:.100}; POST goes to {posts}"
        error = ApiError(failure.status_code, "unknown_route", message)
        headers = failure.headers
    else:
        error = to_api_error(failure)
        headers = {name.decode(): value.decode() for name, value in error.headers}
    return Response(to_json(error.body), error.status, headers, "application/json")
