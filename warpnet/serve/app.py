"""The routes."""

from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from warpnet.errors import WarpNetError
from warpnet.serve import decoders, encoders
from warpnet.serve.dashboard import Dashboard, describe, json_response
from warpnet.serve.exchange import ClientLeft, Endpoint, Handler, Site, to_json
from warpnet.serve.guard import Guard
from warpnet.serve.monitor import Monitor
from warpnet.serve.records import ABANDONED
from warpnet.serve.refusals import Refusal, refusal_for

_HANDLERS: dict[str, Handler] = {
    "/v1/embeddings": encoders.embeddings,
    "/v1/chat/completions": partial(decoders.complete, chat=True),
    "/v1/completions": partial(decoders.complete, chat=False),
    "/v1/rerank": encoders.rerank,
    "/v2/rerank": encoders.rerank,
    "/classify": encoders.classify,
}


def make_app(site: Site, monitor: Monitor) -> ASGIApp:
    """The whole server but for its socket."""
    dashboard = Dashboard(site, monitor)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += [Route(path, Endpoint(site, path, work), methods=["POST"]) for path, work in _HANDLERS.items()]
    for kind in (HTTPException, WarpNetError, ClientLeft):
        app.add_exception_handler(kind, _explain)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(describe, site.models.values()))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(describe(site.find(name)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(site.records.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    app.add_api_route("/", dashboard.page, methods=["GET", "HEAD"])
    app.add_api_websocket_route("/dashboard/feed", dashboard.feed)
    app.add_api_route("/dashboard/move", dashboard.move, methods=["POST"])
    app.add_api_route("/dashboard/profile", dashboard.profile, methods=["POST"])
    app.add_api_route("/dashboard/log-text", dashboard.log_text, methods=["POST"])
    return Guard(app, site)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientLeft):
        return Response(status_code=ABANDONED)
    if isinstance(error, HTTPException):
        message = f"there is no {request.method} {request.scope['path']:.100}; POST goes to {', '.join(_HANDLERS)}"
        refusal, headers = Refusal(error.status_code, "unknown_route", message), error.headers
    else:
        refusal = refusal_for(error)
        headers = {name.decode(): value.decode() for name, value in refusal.headers}
    return Response(to_json(refusal.body), refusal.status, headers, "application/json")
