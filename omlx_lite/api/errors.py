"""Errors in each protocol's format."""

import logging
import sqlite3

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import Scope

from omlx_lite.errors import ContextOverflowError, RequestError, SetupError
from omlx_lite.types import Json

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
MAX_LOGGED_CHARACTERS = 600

log = logging.getLogger(__name__)


def to_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ClientDisconnect):
        return RequestError("The client disconnected.")
    if isinstance(error, SetupError | sqlite3.Error):
        return RequestError(str(error), status=503)
    log.error("A request failed.", exc_info=error)
    return RequestError("The server failed on this request; its log has the cause.", status=500)


def serialize_openai_error(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def serialize_anthropic_error(error: RequestError) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflowError):
        message = f"prompt is too long: {error.num_tokens} tokens > {error.max_tokens} maximum"
        message += f".{error.advice}" if error.advice else ""
    kind = _ANTHROPIC_ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def log_failure(scope: Scope, error: RequestError) -> None:
    """The path and the message may quote the client, so control characters are escaped."""
    text = f"{scope.get('method')} {scope['path'][:100]} failed with {error.status}: {error}"
    escaped = (c if c.isprintable() else ascii(c)[1:-1] for c in text[:MAX_LOGGED_CHARACTERS])
    log.log(logging.ERROR if error.status >= 500 else logging.WARNING, "%s", "".join(escaped))


def create_error_response(scope: Scope, error: RequestError) -> JSONResponse:
    log_failure(scope, error)
    path = scope["path"]
    serialize = (
        serialize_anthropic_error if path.startswith("/v1/messages") else serialize_openai_error
    )
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(serialize(error), error.status, headers)
