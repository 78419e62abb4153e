"""The OpenAPI document. FastAPI writes it from stand-ins for the routes, since the real ones are plain ASGI."""

import re
from collections.abc import Callable
from functools import cache
from inspect import Parameter, Signature
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Form
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from warpnet import __version__
from warpnet.serve.api import response_types
from warpnet.serve.api.routes import OPERATIONS

_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"model": response_types.ErrorResponse, "description": "An error"}
}
_FORM = Form(media_type="multipart/form-data")
_STREAM = {"content": {"text/event-stream": {"schema": {"type": "string"}}}}


def _stand_in(**parameters: object) -> Callable[..., None]:
    """A function with these parameters, for FastAPI to inspect."""

    def route() -> None: ...

    listed = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in parameters.items()]
    vars(route)["__signature__"] = Signature(listed)
    return route


@cache
def document(needs_key: bool) -> dict[str, Any]:
    """The description of every route but the dashboard's."""
    app = FastAPI(title="WarpNet", version=__version__, responses=_ERRORS, generate_unique_id_function=_operation_id)
    key = [Depends(HTTPBearer())] if needs_key else []
    for operation in OPERATIONS:
        route = app.post(
            operation.path,
            summary=operation.handler.__doc__,
            response_model=operation.response,
            responses={200: _STREAM} if "stream" in operation.body.model_fields else None,
            dependencies=key,
        )
        route(_stand_in(body=Annotated[operation.body, _FORM] if operation.form else operation.body))
    for path, summary, response, stand_in in (
        ("/v1/models", "The served models.", response_types.ModelList, _stand_in()),
        ("/v1/models/{name}", "One served model.", response_types.ModelCard, _stand_in(name=str)),
        ("/info", "The first encoder and the server's limits.", response_types.TeiInfo, _stand_in()),
    ):
        app.get(path, summary=summary, response_model=response, dependencies=key)(stand_in)
    app.get("/metrics", summary="Prometheus's text.", response_class=PlainTextResponse, dependencies=key)(_stand_in())
    app.get("/health", summary="Whether the server answers.", response_model=response_types.Health)(_stand_in())
    return app.openapi()


def _operation_id(route: APIRoute) -> str:
    return "_".join(re.findall(r"\w+", route.path))
