"""Calling a server from a command, with its errors as one-line messages."""

import contextlib
from collections.abc import Iterator

import httpx

from omlx_lite.errors import SetupError, summarize_error
from omlx_lite.types import Json


@contextlib.contextmanager
def open_client(url: str, api_key: str | None = None) -> Iterator[httpx.Client]:
    headers = {b"x-api-key": api_key.encode()} if api_key else {}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False) as client:
            yield client
    except (httpx.InvalidURL, httpx.TransportError) as error:
        raise SetupError(f"A request to {url} failed: {summarize_error(error)}.") from error


def is_listening(client: httpx.Client) -> bool:
    try:
        client.get("/health")
    except (httpx.ConnectError, httpx.ConnectTimeout):
        return False
    return True


def read_response(response: httpx.Response) -> Json:
    try:
        body: Json = response.json()
        if response.is_success:
            return body
        message = body["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = "It is not an omlx-lite server. Choose another --port."
    raise SetupError(f"{response.url} returned {response.status_code}. {message}")
