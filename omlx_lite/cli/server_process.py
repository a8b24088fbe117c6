"""A server in the background, which runs for as long as any command holds a lease on it.

A lease is a shared lock on a file. The operating system releases it even if its command is killed,
so no server is orphaned, and no process id is stored.
"""

import contextlib
import fcntl
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx

from omlx_lite.cli.http_client import is_listening
from omlx_lite.errors import SetupError

POLL_SECONDS = 0.05
STOP_TIMEOUT_SECONDS = 30


class ServerLease:
    def __init__(self, lock_path: Path) -> None:
        self._lock_file = lock_path.open("a")
        self._process: subprocess.Popen[bytes] | None = None
        fcntl.flock(self._lock_file, fcntl.LOCK_SH)  # blocks while a previous server stops

    def start_server(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        client: httpx.Client,
        log_path: Path,
    ) -> None:
        """Run `serve ARGUMENTS`, and copy its log to stderr until it answers `client`."""
        # -P keeps the modules in the working directory from shadowing the installed ones.
        command = [sys.executable, "-P", "-m", "omlx_lite.cli.leased_server", self._lock_file.name]
        log_path.touch(0o600)
        with log_path.open("a") as output, log_path.open(errors="replace", newline="") as log:
            log.seek(output.tell())
            self._process = subprocess.Popen(
                [*command, "serve", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # only the banner
                stderr=output,
                start_new_session=True,  # the terminal's Ctrl-C must not reach it
            )
            while not is_listening(client):
                time.sleep(POLL_SECONDS)
                status = self._process.poll()
                print(log.read(), end="", file=sys.stderr, flush=True)
                if status is not None:
                    raise SetupError(f"The server exited with status {status} during startup.")

    def close(self) -> None:
        """After the last lease the server stops by itself. Its parent also waits for that."""
        with self._lock_file, contextlib.suppress(BlockingIOError):
            if self._process:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stop_process(self._process)


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
