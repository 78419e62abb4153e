"""Errors as HTTP sees them, in the shape of OpenAI's."""

import logging

import orjson

from warpnet.errors import (
    InputError,
    MissingFileError,
    NumericError,
    OutOfMemoryError,
    UnsupportedError,
    WarpNetError,
)

Headers = list[tuple[bytes, bytes]]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS: dict[int, Headers] = {
    401: [(b"www-authenticate", b"Bearer")],
    408: [(b"connection", b"close")],
    429: [(b"retry-after", b"1")],
    500: [(b"x-should-retry", b"false")],  # or OpenAI's client would ask twice more for the same failure
    503: [(b"retry-after", b"1")],
}
# The first class that matches gives the status, and the code unless the error carries its own.
_LIBRARY_ERRORS = (
    (InputError, 400, "invalid_value"),
    (UnsupportedError, 400, "unsupported"),
    (MissingFileError, 400, "unsupported"),  # a model may lack a tokenizer
    (OutOfMemoryError, 503, "out_of_memory"),
    (NumericError, 500, "not_finite"),
    (WarpNetError, 500, "model_failed"),
)


class ApiError(WarpNetError):
    """A status other than 200. The message may quote the request; `code` never does."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def headers(self) -> Headers:
        """Those that go with the status."""
        return _HEADERS.get(self.status, [])

    @property
    def body(self) -> dict[str, dict[str, str | None]]:
        """The response's JSON."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def shown(value: object) -> str:
    """The start of a value as JSON, for a message."""
    try:
        text = orjson.dumps(value)[:240].decode(errors="ignore")
    except orjson.JSONEncodeError:
        return "a deeply nested value"
    return text if len(text) <= 60 else f"{text[:60]}..."


def invalid(param: str | None, message: str) -> ApiError:
    """A 400 about one field."""
    return ApiError(400, "invalid_value", message, param)


def to_api_error(error: Exception) -> ApiError:
    """What a client is told of `error`. An unexpected one is logged for the operator, and its message is not sent."""
    if isinstance(error, ApiError):
        return error
    for kind, status, code in _LIBRARY_ERRORS:
        if isinstance(error, kind):
            return ApiError(status, getattr(error, "code", None) or code, str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    return ApiError(500, "internal_error", "the server failed; its standard error says why")
