"""`omlx-lite launch`: running a coding agent on a server, which is started if need be."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from filelock import FileLock
from platformdirs import user_log_path, user_state_path
from tqdm import tqdm

from omlx_lite.cli.agents import AGENTS
from omlx_lite.cli.clients import (
    API_KEY_VARIABLE,
    SETTINGS_FACTORIES,
    Endpoint,
    fetch_model_entry,
)
from omlx_lite.cli.http_client import is_listening, open_client, read_response
from omlx_lite.cli.server_process import ServerLease
from omlx_lite.errors import SetupError
from omlx_lite.settings import format_local_url
from omlx_lite.types import Json

MIN_AGENT_CONTEXT = 32_768  # an agent's first prompt alone has up to 16,000 tokens
POLL_SECONDS = 0.2


def launch_agent(
    name: str,
    arguments: list[str],
    model: str | None,
    config_path: Path | None,
    host: str,
    port: int,
    api_key: str | None,
) -> int:
    """Return the agent's exit status."""
    agent, url = AGENTS[name], format_local_url(host, port)
    if not 0 < port <= 65535:
        raise SetupError("--port must be from 1 to 65535.")
    if not shutil.which(agent.executable):
        raise SetupError(
            f"`{agent.executable}` is not on PATH. "
            f"Install it with `npm install -g {agent.npm_package}`."
        )
    lock_directory = user_state_path("omlx-lite", ensure_exists=True)
    with (
        contextlib.closing(ServerLease(lock_directory / f"launch-{port}.lease")) as lease,
        open_client(url, api_key) as client,
        TemporaryDirectory(prefix="omlx-lite-") as private_directory,
    ):
        with FileLock(lock_directory / f"launch-{port}.lock"):  # two commands start one server
            if not is_listening(client):
                _start_server(lease, client, model, config_path, host, api_key)
        endpoint = _open_model(client, url, api_key, model)
        settings = agent.apply_settings(SETTINGS_FACTORIES[name](endpoint), Path(private_directory))
        return _run_in_foreground([*settings.command, *arguments], settings.environment)


def _start_server(
    lease: ServerLease,
    client: httpx.Client,
    model: str | None,
    config_path: Path | None,
    host: str,
    api_key: str | None,
) -> None:
    port = client.base_url.port or 80
    log_path = user_log_path("omlx-lite", ensure_exists=True) / f"launch-{port}.log"
    log_path.unlink(missing_ok=True)
    print(f"Starting the server, which logs to {log_path}", file=sys.stderr)
    arguments = [f"--host={host}", f"--port={port}"]
    arguments += [f"--config={config_path}"] if config_path else []
    arguments += ["--", model] if model else []
    environment = {**os.environ, **({API_KEY_VARIABLE: api_key} if api_key else {})}
    lease.start_server(arguments, environment, client, log_path)


def _open_model(client: httpx.Client, url: str, api_key: str | None, model: str | None) -> Endpoint:
    """Only a model that the server has opened reports the exact context that fits."""
    name = fetch_model_entry(client, model)["id"]
    read_response(client.post("/api/models/load", json={"model": name}))
    with tqdm(desc=name, unit="B", unit_scale=True, unit_divisor=1024, delay=1) as bar:
        while (status := _fetch_status(client, name))["state"] in ("downloading", "loading"):
            progress = status["progress"] or {"done_bytes": 0, "total_bytes": None}
            bar.desc, bar.total = f"{status['state'].title()} {name}", progress["total_bytes"]
            bar.update(progress["done_bytes"] - bar.n)
            time.sleep(POLL_SECONDS)
    if status["error"]:
        raise SetupError(f"{name} could not be loaded. {status['error']}")
    endpoint = Endpoint.from_entry(url, api_key, fetch_model_entry(client, name))
    message = f"Using {name} at {url}, with {endpoint.max_model_len:,} tokens of context."
    if endpoint.max_model_len < MIN_AGENT_CONTEXT:
        message += f" Most agents need {MIN_AGENT_CONTEXT:,}: see `omlx-lite list`."
    print(message, file=sys.stderr)
    return endpoint


def _fetch_status(client: httpx.Client, name: str) -> Json:
    for row in read_response(client.get("/api/models"))["models"]:
        if row["name"] == name:
            return dict(row)
    raise SetupError(f"{name} was removed from the server's models.yaml.")


def _run_in_foreground(command: list[str], variables: dict[str, str]) -> int:
    # The terminal sends these to the agent too. Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        process = subprocess.Popen(command, env=os.environ | variables)
    except OSError as error:
        raise SetupError(f"`{command[0]}` cannot be run: {error.strerror}.") from error
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: process.send_signal(number))
    status = process.wait()
    return status if status >= 0 else 128 - status  # a shell's status for a signal
