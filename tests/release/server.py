"""Runs the command on the fixture's model, through public interfaces alone."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

FIXTURE_DIRECTORY = Path(__file__).parent / "v0.1.0"
COMMAND = [sys.executable, "-m", "omlx_lite"]


@contextlib.contextmanager
def run_server(data_directory):
    options = ["--config", FIXTURE_DIRECTORY / "models.yaml", "--data-dir", data_directory]
    options += ["--port", "0", "--reasoning-ttl", "36500d"]
    with subprocess.Popen([*COMMAND, "serve", *options], stdout=subprocess.PIPE) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stdout.readline().decode())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def read_help(*arguments):
    environment = os.environ | {"COLUMNS": "400", "TERM": "dumb"}
    return subprocess.check_output([*COMMAND, *arguments, "--help"], text=True, env=environment)
