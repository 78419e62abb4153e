"""Errors as HTTP sees them, in the shape of OpenAI's."""

import logging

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


class ApiError(WarpNetError):
    """A status other than 200. The message may quote the request; `code` never does."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def headers(self) -> Headers:
        """Those that go with the status."""
        return _HEADERS.get(self.status, [])

    @property
    def body(self) -> dict[str, object]:
        """The response's JSON."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str | None, message: str) -> ApiError:
    """A 400 about one field."""
    return ApiError(400, "invalid_value", message, param)


def to_api_error(error: Exception) -> ApiError:
    """What a client is told of `error`. One that nobody meant to raise goes to the operator instead."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return invalid(None, str(error))
    if isinstance(error, UnsupportedError | MissingFileError):  # a model may lack a tokenizer
        return ApiError(400, "unsupported", str(error))
    if isinstance(error, OutOfMemoryError):
        return ApiError(503, "out_of_memory", str(error))
    if isinstance(error, WarpNetError):
        return ApiError(500, "not_finite" if isinstance(error, NumericError) else "model_failed", str(error))
    logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
    return ApiError(500, "internal_error", "the server failed; its standard error says why")
