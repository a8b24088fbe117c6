"""The command-line interface, run in subprocesses."""

import json
import os
import re
import socket
import subprocess
import sys
import tomllib

import pytest

from benchmarks.conversation import send_chat_request, to_history_message
from benchmarks.launch import launch_omlx_lite
from omlx_lite.cli.clients import find_endpoint, format_instructions
from omlx_lite.cli.doctor import print_report
from omlx_lite.cli.main import main
from omlx_lite.cli.tool_commands import ClientName
from omlx_lite.config import load_config
from omlx_lite.worker.payload_store import PayloadStore
from tests.harness import generate_text, system_message, user_message

PRETRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_cli(*arguments, cwd, **env):
    command = [sys.executable, "-m", "omlx_lite", *map(str, arguments)]
    env = os.environ | {"OMLX_LITE_DATA_DIR": str(cwd / "data")} | env
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, timeout=120)


def test_usage_error_prints_one_line_and_exits_with_1(tmp_path, standin):
    (tmp_path / "bad.yaml").write_text("models:\n  a:\n    sorce: x\n")
    (tmp_path / "gone.yaml").write_text("models:\n  a:\n    source: ./gone\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cases = {
            "Did you mean 'source'": ["--config", "bad.yaml"],
            "gone does not exist": ["--config", "gone.yaml", "--port", 0],
            "could not be downloaded": ["nobody/nothing", "--port", 0],
            "--port": [standin(), "--port", listener.getsockname()[1]],
            "--ram-cache: 'lots'": ["--ram-cache", "lots"],
            "--log-level must be": ["--log-level", "loud"],
            "Raise --memory": [standin(), "--memory", "1MB", "--port", 0],
        }
        for expected_message, arguments in cases.items():
            process = run_cli("serve", *arguments, cwd=tmp_path, HF_HUB_OFFLINE="1")
            assert process.returncode == 1
            assert expected_message in process.stderr, process.stderr
            assert process.stderr.count("\n") == 1, process.stderr


def test_cache_persists_after_sigterm_and_reasoning_after_sigkill(tmp_path, standin):
    messages, completions = [system_message(generate_text(300)), user_message("Hi")], []
    runs = (("terminate", []), ("kill", []), ("terminate", ["--disk-cache", "0"]))
    for stop_method, options in runs:
        with launch_omlx_lite(tmp_path, standin(), *options) as server:
            completions.append(send_chat_request(server.client, messages))
            messages += [to_history_message(completions[-1], "drop"), user_message("More")]
            if stop_method == "kill":
                assert "DELETE /api/cache" in run_cli("cache", "clear", cwd=tmp_path).stderr
            getattr(server.popen, stop_method)()
            assert server.popen.wait(20) == (0 if stop_method == "terminate" else -9)
    first, second, third = completions
    assert second.cached_tokens == first.prompt_tokens + first.output_tokens
    assert second.cache_report["tier"] == "disk"
    assert (third.cached_tokens, third.cache_report["replayed"]) == (0, 2)
    num_new_tokens = second.prompt_tokens - second.cached_tokens
    assert third.prompt_tokens - second.prompt_tokens - second.output_tokens == num_new_tokens
    log_text = server.log_path.read_text()
    assert re.search(r"Context: [\d,]+ tokens", log_text)
    assert re.search(r"^\d{4}-\d\d-\d\d [\d:]{8} INFO Shutting down", log_text, re.MULTILINE)
    assert "curl http://127.0.0.1" in log_text and "Traceback" not in log_text
    assert "3 turns" in run_cli("cache", "info", cwd=tmp_path).stdout
    assert run_cli("cache", "clear", cwd=tmp_path).returncode == 0
    assert {file.name for file in (tmp_path / "data").iterdir()} <= {"lock"}


def test_engine_crash_exits_with_1_whatever_the_setup_error_status(tmp_path, standin):
    script = (
        "import omlx_lite.cli.server as server, omlx_lite.engine.core as core\n"
        "from omlx_lite.cli.main import main\n"
        "server._print_banner = lambda *_: setattr(core.EngineCore, 'run_idle_tasks', None)\n"
        "main()"
    )
    options = ["--port", "0", "--data-dir", tmp_path, "--log-level", "ERROR"]
    process = subprocess.run(
        [sys.executable, "-c", script, "serve", standin(), *options],
        env=os.environ | {"OMLX_LITE_SETUP_ERROR_STATUS": "0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 1 and "omlx-lite: The engine crashed" in process.stderr
    assert " INFO " not in process.stderr


def test_pretrained_model_answers_correctly_and_hits_the_cache(tmp_path):
    with launch_omlx_lite(tmp_path, PRETRAINED_MODEL) as server:
        messages = [user_message("What is the capital of France?")]
        first = send_chat_request(
            server.client, messages, model="SmolLM2-135M-Instruct", max_tokens=12
        )
        messages += [to_history_message(first, "drop"), user_message("And of Italy?")]
        second = send_chat_request(server.client, messages, max_tokens=12)
    assert "Paris" in first.content and "Rome" in second.content
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"arch": "dense"}, {"arch": "moe", "vision": True}, {"dtype": "bfloat16", "bits": 4}],
    ids=str,
)
def test_doctor_passes(standin, capsys, options):
    assert print_report(load_config(None, str(standin(**options))), None)
    assert capsys.readouterr().out.count("\nok ") == 8 + ("vision" in options)


def test_doctor_fails_on_corrupt_state(standin, monkeypatch, capsys):
    read_payload = PayloadStore._read_payload

    def read_corrupt_payload(*arguments):
        attention, (spec, arrays) = read_payload(*arguments).items()
        return dict([attention, (spec, [array * 0.9 for array in arrays])])

    monkeypatch.setattr(PayloadStore, "_read_payload", read_corrupt_payload)
    monkeypatch.setattr(sys, "argv", ["omlx-lite", "doctor", str(standin())])
    with pytest.raises(SystemExit) as exc_info:
        main()
    assert exc_info.value.code == 1
    assert "MISMATCH  warm from disk" in capsys.readouterr().out


def test_connect_prints_server_url_model_name_and_context_length(serve, standin):
    server = serve(standin(context=4000), api_key="it's")
    endpoint = find_endpoint("127.0.0.1", server.port, "it's", None, None)
    for client in ClientName:
        text = format_instructions(client, endpoint)
        assert all(value in text for value in (server.url, "qwen", "4000"))
        if text.startswith("# In ~"):
            content = text.partition("\n")[2].partition("# In a shell")[0]
            assert (tomllib.loads if client == "codex" else json.loads)(content)
