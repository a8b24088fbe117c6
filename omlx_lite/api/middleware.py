"""Access control. Every route requires the API key unless it is listed here."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from omlx_lite.api.errors import create_error_response
from omlx_lite.errors import RequestError
from omlx_lite.settings import Settings, is_loopback

PUBLIC_PATHS = ("/", "/health")
STATIC_PREFIX = "/static/"
QUERY_TOKEN_PREFIX = "/api/cache/reasoning"


class AccessMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            try:
                self._check_access(HTTPConnection(scope))
            except RequestError as error:
                app = create_error_response(scope, error)
        await app(scope, receive, send)

    def _check_access(self, request: HTTPConnection) -> None:
        headers, path = request.headers, request.scope["path"]
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_allowed_host(host):
            raise RequestError(
                f"The host {host!r} is not allowed. Add it with --allow-host.", status=403
            )
        own_origins = (f"http://{host}", f"https://{host}")
        if (
            origin is not None
            and origin not in own_origins
            and not {origin, "*"} & {*self._settings.allow_origins}
        ):
            raise RequestError(
                f"The origin {origin!r} is not allowed. Add it with --allow-origin.", status=403
            )
        if (
            path not in PUBLIC_PATHS
            and not path.startswith(STATIC_PREFIX)
            and not self._has_api_key(request)
        ):
            message = "The API key is missing or wrong. Send it as a Bearer token or as x-api-key."
            raise RequestError(message, status=401, code="invalid_api_key")
        # A web page can POST any other media type without a CORS preflight.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.scope.get("method") == "POST" and media_type != "application/json":
            raise RequestError("Send the body with Content-Type: application/json.", status=415)

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if is_loopback(name) or {name, host.lower(), "*"} & {
                self._settings.host,
                *self._settings.allow_hosts,
            }:
                return True
            # DNS rebinding needs a host name, so a non-loopback server accepts any IP address.
            return not is_loopback(self._settings.host) and bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _has_api_key(self, request: HTTPConnection) -> bool:
        if (key := self._settings.api_key) is None:
            return True
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        headers = [
            bearer.strip() if scheme.lower() == "bearer" else "",
            request.headers.get("x-api-key", ""),
        ]
        candidates = [header.encode("latin-1") for header in headers]
        if request.scope["path"].startswith(QUERY_TOKEN_PREFIX):
            candidates.append(request.query_params.get("token", "").encode())
        return any(hmac.compare_digest(candidate, key.encode()) for candidate in candidates)
