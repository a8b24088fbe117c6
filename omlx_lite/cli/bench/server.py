"""The benchmark's own server, with one model entry for each setting that it compares."""

import contextlib
import json
import math
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from omlx_lite.cli.http_client import open_client, read_response
from omlx_lite.cli.server_process import ServerLease, find_free_port
from omlx_lite.config import ModelConfig
from omlx_lite.types import Json

SPECULATION_ENTRIES = {True: "speculation-on", False: "speculation-off"}
STORE_ENTRIES = {True: "store-on", False: "store-off"}  # by cache_reasoning_output
_INHERITED_VARIABLES = ("OMLX_LITE_WIRED_LIMIT",)


@dataclass(frozen=True)
class Reply:
    message: Json
    timings: Json
    prompt_tokens: int
    cached_tokens: int
    ttft_ms: float  # on the server's clock, from the request's arrival


class BenchServer:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self.deadline = math.inf  # in time.monotonic(). A request raises TimeoutError at it.

    def send_chat_request(self, model: str, messages: list[Json], **options: object) -> Reply:
        body = {"model": model, "messages": messages, "seed": 0} | options
        completion = self.send_request("POST", "/v1/chat/completions", body)
        record = self.send_request("GET", "/api/requests")["requests"][0]
        return Reply(
            completion["choices"][0]["message"],
            completion["timings"],
            record["prompt_tokens"],
            record["cached_tokens"],
            1000 * record["first_token"],
        )

    def send_request(self, method: str, path: str, body: Json | None = None) -> Json:
        if (seconds_left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        timeout = seconds_left if math.isfinite(seconds_left) else None
        try:
            return read_response(self._client.request(method, path, json=body, timeout=timeout))
        except httpx.TimeoutException as error:
            raise TimeoutError from error

    def wait_until_idle(self) -> Json:
        """Return /api/stats."""
        while not (stats := self.send_request("GET", "/api/stats"))["idle"]:
            time.sleep(0.01)
        return stats

    def open_models(self) -> int:
        """Return the context that fits with every entry."""
        names = [*SPECULATION_ENTRIES.values(), *STORE_ENTRIES.values()]
        replies = (
            self.send_request("POST", "/tokenize", {"model": n, "prompt": ""}) for n in names
        )
        return min(int(reply["max_model_len"]) for reply in replies)


@contextlib.contextmanager
def start_bench_server(model: ModelConfig, memory: int | None = None) -> Iterator[BenchServer]:
    """The data directory is temporary, so the user's cache is neither read nor written."""
    entry = model.model_dump(mode="json", exclude_defaults=True, exclude={"aliases"})
    models = {
        SPECULATION_ENTRIES[True]: entry | {"num_draft_tokens": model.num_draft_tokens or None},
        SPECULATION_ENTRIES[False]: entry | {"num_draft_tokens": 0},
    }
    for is_stored, name in STORE_ENTRIES.items():
        # Prefill-ahead would mask most of each flag's effect.
        models[name] = entry | {"cache_reasoning_output": is_stored, "prefill_ahead": False}
    port, api_key = find_free_port(), secrets.token_hex()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("OMLX_LITE_") or name in _INHERITED_VARIABLES
    }
    with (
        TemporaryDirectory(prefix="omlx-lite-bench-") as temp_path,
        contextlib.closing(ServerLease(Path(temp_path, "lease"))) as lease,
        open_client(f"http://127.0.0.1:{port}", api_key) as client,
    ):
        config_path = Path(temp_path, "models.yaml")
        config = {"default": SPECULATION_ENTRIES[True], "models": models}
        config_path.write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        arguments = [f"--config={config_path}", f"--port={port}", f"--data-dir={temp_path}/data"]
        arguments += ["--disk-cache=0", "--log-level=warning"]
        arguments += [f"--memory={memory}"] if memory is not None else []
        environment["OMLX_LITE_API_KEY"] = api_key
        lease.start_server(arguments, environment, client, Path(temp_path, "server.log"))
        yield BenchServer(client)
