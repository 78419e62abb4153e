"""The routes."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from warpnet.errors import WarpNetError
from warpnet.serve.api.routes import OPERATIONS
from warpnet.serve.dashboard.monitor import Monitor
from warpnet.serve.dashboard.routes import Dashboard, describe
from warpnet.serve.errors import ApiError, to_api_error
from warpnet.serve.http.access import AccessControl
from warpnet.serve.http.endpoint import Endpoint
from warpnet.serve.http.wire import json_response, to_json
from warpnet.serve.metrics import CLIENT_CLOSED
from warpnet.serve.state import AppState


def make_app(state: AppState, monitor: Monitor) -> ASGIApp:
    """The whole server but for its socket."""
    dashboard = Dashboard(state, monitor)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += [
        Route(operation.path, Endpoint(state, operation), methods=["POST"]) for operation in OPERATIONS
    ]
    for kind in (HTTPException, WarpNetError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(describe, state.models.values()))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(describe(state.find(name)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    app.add_api_route("/", dashboard.page, methods=["GET", "HEAD"])
    app.add_api_websocket_route("/dashboard/feed", dashboard.feed)
    app.add_api_route("/dashboard/move", dashboard.move, methods=["POST"])
    app.add_api_route("/dashboard/profile", dashboard.profile, methods=["POST"])
    app.add_api_route("/dashboard/log-text", dashboard.log_text, methods=["POST"])
    return AccessControl(app, state)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_CLOSED)
    if isinstance(error, HTTPException):
        posts = ", ".join(operation.path for operation in OPERATIONS)
        message = f"there is no {request.method} {request.scope['path']:.100}; POST goes to {posts}"
        refusal, headers = ApiError(error.status_code, "unknown_route", message), error.headers
    else:
        refusal = to_api_error(error)
        headers = {name.decode(): value.decode() for name, value in refusal.headers}
    return Response(to_json(refusal.body), refusal.status, headers, "application/json")
