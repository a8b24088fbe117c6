"""Launch a server as a subprocess on a free loopback port."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from omlx_lite.cli.server_process import find_free_port, stop_process


@dataclass(frozen=True)
class ServerProcess:
    popen: subprocess.Popen[bytes]
    client: httpx.Client
    log_path: Path


@contextlib.contextmanager
def launch_server(
    command: Sequence[object],
    working_directory: Path,
    env: dict[str, str] | None = None,
    port: int | None = None,
) -> Iterator[ServerProcess]:
    """Run `command --port N` in `working_directory` until the context exits."""
    port, log_path = port or find_free_port(), working_directory / "server.log"
    working_directory.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") as log_file:
        popen = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            stdout=log_file,
            stderr=log_file,
            cwd=working_directory,
            env=os.environ | (env or {}),
        )
    try:
        base_url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=base_url, timeout=900, trust_env=False) as client:
            while not _is_healthy(client):
                if popen.poll() is not None:
                    raise RuntimeError(
                        f"The server exited with status {popen.returncode} during startup:\n"
                        f"{log_path.read_text()[-2000:]}"
                    )
                time.sleep(0.05)
            yield ServerProcess(popen, client, log_path)
    finally:
        stop_process(popen)


def launch_omlx_lite(
    working_directory: Path, *options: object, port: int | None = None
) -> contextlib.AbstractContextManager[ServerProcess]:
    command = [sys.executable, "-m", "omlx_lite", "serve", "--data-dir", working_directory / "data"]
    return launch_server([*command, *options], working_directory, port=port)


def _is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
