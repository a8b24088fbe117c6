"""`omlx-lite launch`, with a script in an agent's place. benchmarks/agents.py runs real agents."""

import json
import os
import signal
import tomllib
from pathlib import Path

import httpx
import pytest

from omlx_lite.cli.agents import AGENTS
from omlx_lite.cli.http_client import is_listening
from omlx_lite.cli.server_process import find_free_port
from omlx_lite.config import ModelConfig
from tests.executables import ScratchHome
from tests.harness import wait_until

API_KEY = "!$secret"
# Prints what it was given, then exits with the status that it reads.
AGENT_SOURCE = """
import json, os, signal, sys
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
paths = [*sys.argv[1:], os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH", "")]
files = {path: open(path).read() for path in paths if os.path.isfile(path)}
print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "files": files}), flush=True)
sys.exit(int(sys.stdin.readline() or 0))
"""


@pytest.fixture
def home(tmp_path):
    home = ScratchHome(tmp_path)
    for agent in AGENTS.values():
        home.write_executable(agent.executable, AGENT_SOURCE)
    return home


def test_each_agent_receives_the_context_that_fits_and_no_key_in_argv(home, serve, standin):
    model_name, source = 'a "b".c', standin(context=10**7, vision=True)
    server = serve(
        api_key=API_KEY, memory=2**29, extra_models={model_name: ModelConfig(source=str(source))}
    )
    for name in AGENTS:
        options = ["--port", server.port, "--model", model_name, "--api-key", API_KEY]
        process = home.run_cli("launch", name, *options, "--", "--model", "$(a b)")
        assert process.returncode == 0, process.stderr
        received = json.loads(process.stdout)
        max_model_len = server.context.models.opened[model_name].max_model_len
        assert max_model_len < 10**7
        assert str(max_model_len) in process.stdout and server.url in process.stdout
        assert received["argv"][-2:] == ["--model", "$(a b)"]
        assert API_KEY in received["env"].values() and "secret" not in str(received["argv"])
        assert not any(Path(path).exists() for path in received["files"])
        assert ("image" in process.stdout) == (name in ("opencode", "qwen-code", "pi"))
        if name == "codex":
            lines = (option.removeprefix("--config=") for option in received["argv"][:-2])
            assert tomllib.loads("\n".join(lines))["model"] == model_name
    assert {path.name for path in home.directory.iterdir()} <= {"bin", ".local", "Library"}
    assert server.http.get("/health").is_success


def test_server_survives_ctrl_c_and_stops_after_the_last_agent(home, standin):
    port = find_free_port()
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    arguments = ["launch", "claude", "--port", port, "--model", standin(), "--api-key", API_KEY]
    with client, home.start_cli(*arguments) as first:
        assert "ANTHROPIC_BASE_URL" in first.stdout.readline(), first.stderr.read()
        with home.start_cli(*arguments) as second:
            assert "ANTHROPIC_BASE_URL" in second.stdout.readline()
            os.killpg(first.pid, signal.SIGINT)
            assert first.stdout.readline() == "interrupted\n"
            _, stderr = first.communicate("7\n", timeout=60)
            assert first.returncode == 7
            assert client.get("/v1/models").status_code == 401
            second.kill()
            wait_until(lambda: not is_listening(client))
    (log_path,) = home.directory.rglob(f"launch-{port}.log")
    assert str(log_path) in stderr
    assert "Loaded" in log_path.read_text() and "Traceback" not in log_path.read_text()


def test_sigterm_reaches_the_agent_and_sets_the_exit_status(home, server):
    with home.start_cli("launch", "pi", "--port", server.port) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM


def test_errors_name_their_cause(home, serve, standin):
    port = serve(api_key=API_KEY).port
    (home.bin_directory / "codex").unlink()
    cases = {
        "npm install -g @openai/codex": ["codex", "--port", find_free_port()],
        "API key is missing or wrong": ["pi", "--port", port],
        "Choose one of: qwen": ["pi", "--port", port, "--api-key", API_KEY, "--model", "other"],
        "--memory: 'lots'": ["pi", "--port", find_free_port(), "--model", standin()],
    }
    for expected_message, arguments in cases.items():
        process = home.call_main("launch", *arguments, OMLX_LITE_MEMORY="lots")
        assert (process.returncode, process.stdout) == (1, "")
        assert expected_message in process.stderr and "Traceback" not in process.stderr
    assert len(list(home.directory.rglob("launch-*.log"))) == 1
