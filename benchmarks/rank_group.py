"""Launch a group of ranks on loopback."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.launch import ServerProcess, find_free_port, launch_server


def create_rank_environments(directory: Path, num_ranks: int = 2) -> list[dict[str, str]]:
    path = directory / "hostfile.json"
    path.write_text(json.dumps([[f"127.0.0.1:{find_free_port()}"] for _ in range(num_ranks)]))
    return [{"MLX_RANK": str(rank), "MLX_HOSTFILE": str(path)} for rank in range(num_ranks)]


@contextlib.contextmanager
def launch_two_ranks(
    command: Sequence[object],
    directory: Path,
    env: dict[str, str] | None = None,
    follower_command: Sequence[object] | None = None,
) -> Iterator[tuple[ServerProcess, subprocess.Popen[bytes]]]:
    """Yield rank 0's server, and rank 1's process. Both get the same --port."""
    directory.mkdir(parents=True, exist_ok=True)
    driver_env, follower_env = (e | (env or {}) for e in create_rank_environments(directory))
    port = find_free_port()
    with (directory / "follower.log").open("ab") as log_file:
        follower = subprocess.Popen(
            [*map(str, follower_command or command), "--port", str(port)],
            stdout=log_file,
            stderr=log_file,
            cwd=directory,
            env=os.environ | follower_env,
        )
    try:
        with launch_server(command, directory, driver_env, port) as server:
            yield server, follower
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            follower.wait(10)
        follower.kill()
