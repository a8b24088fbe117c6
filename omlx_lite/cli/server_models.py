"""`ps` and `unload`, which ask a running server."""

import contextlib
import json
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException  # httpx takes longer to import than `ps` runs
from typing import Any
from urllib.parse import urlsplit

from omlx_lite.cli.table import print_table
from omlx_lite.errors import SetupError, summarize_error
from omlx_lite.settings import format_local_url
from omlx_lite.units import format_size

STATS_TIMEOUT_SECONDS = 5
UNLOAD_TIMEOUT_SECONDS = 120  # it waits for the engine, which may be loading another model


@dataclass(frozen=True)
class ServerAddress:
    host: str
    port: int
    api_key: str | None


def print_active_models(address: ServerAddress) -> None:
    stats = _call_server(address, "/api/stats", STATS_TIMEOUT_SECONDS)
    rows = [("NAME", "STATE", "MEMORY", "REQUESTS")]
    for model in stats["models"]:
        # A server of release 0.1.0 has no `state`.
        state = model.get("state", "loaded" if model["loaded"] else "unloaded")
        if progress := model.get("progress"):
            done_bytes, total_bytes = progress["done_bytes"], progress["total_bytes"]
            state += f" {done_bytes / max(total_bytes, 1):.0%} of {format_size(total_bytes)}"
        if state != "unloaded":
            num_requests = sum(request["model"] == model["name"] for request in stats["running"])
            rows.append((model["name"], state, format_size(model["bytes"]), str(num_requests)))
    print_table(rows)


def request_unload(address: ServerAddress, model: str | None) -> None:
    result = _call_server(address, "/api/models/unload", UNLOAD_TIMEOUT_SECONDS, {"model": model})
    names = ", ".join(result["unloaded"])
    print(f"Unloaded {names}." if names else "Nothing was loaded.")


def _call_server(address: ServerAddress, path: str, timeout: float, body: object = None) -> Any:
    url, headers = (
        format_local_url(address.host, address.port),
        {"Content-Type": b"application/json"},
    )
    if address.api_key:
        headers["x-api-key"] = address.api_key.encode()
    try:
        with contextlib.closing(
            HTTPConnection(urlsplit(url).netloc, timeout=timeout)
        ) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            content = response.read()
    except (OSError, HTTPException, OverflowError, ValueError) as error:
        raise SetupError(
            f"No server answers at {url}: {summarize_error(error)}. "
            "Start one with `omlx-lite serve`, or set --host and --port."
        ) from error
    if response.status == 401:
        raise SetupError(f"The API key for {url} is missing or wrong. Set --api-key.")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        result = json.loads(content)
        if response.status != 200:
            raise SetupError(result["error"]["message"])
        if "unloaded" in result or "running" in result:
            return result
    raise SetupError(f"The server at {url} is not omlx-lite. Set --port.")
