"""A form with a file, which goes to the disk as it arrives."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from warpnet.serve.errors import ApiError, invalid, shown
from warpnet.serve.settings import Settings

_MOST_FIELDS = 32


async def read_form(scope: Scope, receive: Receive, settings: Settings, cleanup: ExitStack) -> dict[str, Any]:
    """The fields that are not empty: texts, lists for names that end in [], and a binary file that `cleanup` closes.

    The client has the body's timeout again for each `max_body` bytes that it has sent.
    """
    began, received = time.monotonic(), 0

    def require_small(size: int) -> None:
        if size > settings.max_upload:
            message = f"the upload is over this server's limit of {settings.max_upload:,} bytes"
            raise ApiError(413, "body_too_large", message)

    async def limited() -> Message:
        nonlocal received
        allowed = settings.body_timeout * (1 + received / settings.max_body)
        try:
            message = await asyncio.wait_for(receive(), began + allowed - time.monotonic())
        except asyncio.TimeoutError:
            raise ApiError(408, "body_timeout", f"the upload took over {allowed:.0f} s to arrive") from None
        require_small(received := received + len(message.get("body", b"")))
        return message

    request = Request(scope, limited)
    require_small(int(request.headers.get("content-length", 0)))
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "invalid_form", "the body must be multipart/form-data, as from curl -F file=@talk.mp3")
    try:
        form = await request.form(max_files=1, max_fields=_MOST_FIELDS)
    except (HTTPException, MultiPartException, ValueError) as error:
        raise ApiError(400, "invalid_form", f"the form is not valid: {getattr(error, 'detail', error)}") from None
    items = [
        (name, cleanup.enter_context(value.file) if isinstance(value, UploadFile) else value)
        for name, value in form.multi_items()
        if value != ""
    ]
    values: dict[str, Any] = {}
    for name, value in items:
        if name.removesuffix("[]") in values and not (name.endswith("[]") and isinstance(values[name[:-2]], list)):
            raise invalid(None, f"the form has the field {shown(name)} twice")
        if name.endswith("[]"):
            values.setdefault(name[:-2], []).append(value)
        else:
            values[name] = value
    return values
