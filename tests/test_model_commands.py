"""`list`, `pull`, `rm`, `ps` and `unload`, against a hub and a server on loopback ports."""

import contextlib
import io
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir, snapshot_download

from omlx_lite.cli import main
from omlx_lite.config import load_config, read_pulled_sources
from omlx_lite.settings import Settings
from omlx_lite.storage.hub_cache import find_complete_snapshot
from tests.fake_hub import run_fake_hub
from tests.harness import Server, wait_until
from tests.samples import GREETING

HEAVY_MODULES = {"mlx", "mlx_lm", "transformers", "numpy", "httpx", "httpx2", "rich", "starlette"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, standin):
    monkeypatch.chdir(tmp_path)
    with run_fake_hub(tmp_path, monkeypatch) as hub:
        hub.repositories = {"org/a": standin(), "org/b": standin(seed=1)}
        yield hub


@pytest.fixture
def run_command(monkeypatch, capsys):
    monkeypatch.setattr(main, "_minimize_start_time", lambda: None)  # it alters the whole process

    def run_main(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["omlx-lite", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exc_info:
            main.main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=exc_info.value.code, stdout=stdout, stderr=stderr)

    return run_main


def write_config(**models):
    Path("models.yaml").write_text(json.dumps({"models": models}))


def find_row(result, name):
    return next(line for line in result.stdout.splitlines() if line.startswith(f"{name} ")).split()


def list_cached_ids():
    return {repository.repo_id for repository in scan_cache_dir("hub").repos}


@contextlib.contextmanager
def serve_config(data_directory):
    server = Server(None, Settings(data_directory), load_config(None, None))
    try:
        yield server
    finally:
        server.stop()


@pytest.mark.parametrize("ignores_range", [False, True])
def test_pull_resumes_inside_a_file(hub, run_command, standin, ignores_range):
    weights = (standin() / "model.safetensors").read_bytes()
    hub.max_weight_bytes = offset = len(weights) // 3
    result = run_command("pull", "org/a")
    assert result.status == 1 and "Retry to resume" in result.stderr
    assert (find_complete_snapshot("org/a"), read_pulled_sources()) == (None, [])
    hub.max_weight_bytes, hub.weight_offsets, hub.ignores_range = None, [], ignores_range
    assert run_command("pull", "https://huggingface.co/org/a").status == 0
    assert hub.weight_offsets == [0 if ignores_range else offset]
    snapshot = Path(snapshot_download("org/a", local_files_only=True))
    assert (snapshot / "model.safetensors").read_bytes() == weights
    hub.request_paths.clear()
    assert (run_command("pull", "a").status, hub.request_paths) == (0, [])


def test_pull_discards_a_corrupt_file(hub, run_command):
    hub.corrupts_weights = True
    assert "checksum" in run_command("pull", "org/a").stderr
    hub.corrupts_weights = False
    assert (run_command("pull", "org/a").status, hub.weight_offsets) == (0, [0, 0])


def test_pull_refuses_bad_input_before_any_download(hub, run_command, tmp_path):
    (directory := tmp_path / "gguf").mkdir()
    (directory / "model.gguf").write_text("weights")
    hub.repositories["org/gguf"] = directory
    cases = {
        "Raise --memory": ["org/a", "--memory", "1MB"],
        "answered 404": ["org/absent"],
        "not a GGUF one": ["org/gguf"],
        "Choose one of": ["absent"],
        "MODEL is empty": [""],
        "is a directory": [hub.repositories["org/a"]],
    }
    for message, arguments in cases.items():
        result = run_command("pull", *arguments)
        assert result.status == 1 and message in result.stderr
    assert hub.weight_offsets == read_pulled_sources() == []


def test_pull_warns_of_a_short_context_before_the_download(hub, run_command, standin, caplog):
    hub.repositories["org/long"] = standin(context=262_144)
    assert run_command("pull", "org/long", "--memory", "40MB").status == 0
    assert caplog.text.index("`kv_bits: 8`") < caplog.text.index("Downloading org/long")


def test_rm_requires_confirmation_and_retains_shared_files(hub, run_command, standin, tmp_path):
    hub.repositories["org/head"] = standin(seed=1)
    own_directory = shutil.copytree(standin(), tmp_path / "own")
    entries = {name: {"source": f"org/{name}", "draft_model": "org/head"} for name in "ab"}
    write_config(**entries, own={"source": "./own"})
    assert [run_command("pull", name).status for name in "ab"] == [0, 0]
    for stdin in ("n\n", ""):
        assert run_command("rm", "a", stdin=stdin).status == 1
    assert list_cached_ids() == {"org/a", "org/b", "org/head"}
    assert run_command("rm", "a", stdin="y\n").status == 0
    assert list_cached_ids() == {"org/b", "org/head"}
    assert "is not downloaded" in run_command("rm", "a", "--yes").stderr
    assert run_command("rm", "b", "--yes").status == 0
    assert (list_cached_ids(), read_pulled_sources()) == (set(), [])
    assert run_command("rm", "own", "--yes").status == 1
    assert (own_directory / "model.safetensors").is_file()


def test_list_predicts_the_context_and_caches_the_metadata(hub, run_command, serve, standin):
    hub.repositories["org/long"] = directory = standin(context=262_144)
    write_config(long={"source": "org/long"}, capped={"source": "org/long", "max_model_len": 1000})
    result = run_command("list", "--memory", "64MB")
    *_, downloaded, context, _ = find_row(result, "long")
    max_model_len = serve(directory, memory=2**26).model.max_model_len
    assert downloaded == "no" and max_model_len < 262_144
    assert int(context.replace(",", "")) == pytest.approx(max_model_len, rel=0.05)
    assert find_row(result, "capped")[-2] == "1,000"
    assert find_row(result, "qwen3.8-27b")[1:4] == ["?", "no", "?"]
    hub.request_paths.clear()
    assert "does not fit" in run_command("list", "--memory", "1MB").stdout
    assert hub.request_paths == []


def test_running_server_follows_pull_and_edits(hub, run_command, standin, tmp_path, caplog):
    write_config(qwen={"source": str(standin())})
    with serve_config(tmp_path / "data") as server:
        assert server.post_chat(GREETING, model="b").status_code == 404
        run_command("pull", "org/b")
        assert server.post_chat(GREETING, model="b", max_tokens=1).json()["model"] == "org/b"
        run_command("rm", "b", "--yes")
        assert server.post_chat(GREETING, model="b").status_code == 404
        assert run_command("unload", "--port", server.port).status == 0
        assert server.http.get("/api/stats").json()["memory"]["weights"] == 0

        write_config(qwen={"source": str(standin()), "max_model_len": 16})
        assert "length is 16 tokens" in server.post_chat(GREETING * 9).text
        Path("models.yaml").write_text("models:\n  qwen:\n    sorce: x\n")
        wait_until(lambda: "line 3: unknown key 'sorce'" in caplog.text)
        assert "length is 16 tokens" in server.post_chat(GREETING * 9).text


def test_ps_and_unload_follow_the_server(hub, run_command, standin, tmp_path):
    write_config(qwen={"source": str(standin())}, b={"source": "org/b"})
    with serve_config(tmp_path / "data") as server:
        options = ("--port", server.port)
        assert find_row(run_command("ps", *options), "qwen")[1] == "loaded"
        assert run_command("unload", "qwen", *options).stdout == "Unloaded qwen.\n"
        assert "qwen" not in run_command("ps", *options).stdout
        assert "Choose one of: qwen, b" in run_command("unload", "c", *options).stderr
        hub.unblocked.clear()
        server.http.post("/api/models/pull", json={"model": "b"})
        wait_until(lambda: hub.weight_offsets)
        _, state, percentage, *_ = find_row(run_command("ps", *options), "b")
        assert state == "downloading" and 0 <= int(percentage.removesuffix("%")) < 100
        hub.unblocked.set()
        server.wait_until_idle()


def test_ps_explains_a_wrong_key_and_a_missing_server(run_command, serve, monkeypatch):
    port = serve(api_key="secret").port
    assert "--api-key" in run_command("ps", "--port", port).stderr
    assert run_command("ps", "--port", port, "--api-key", "secret").status == 0
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run_command("ps", "--port", unused.getsockname()[1])
    assert result.status == 1 and "No server answers" in result.stderr
    monkeypatch.setenv("OMLX_LITE_SETUP_ERROR_STATUS", "78")
    assert run_command("serve", "--config", "absent.yaml").status == 78


def test_short_commands_import_no_heavy_module(run_command, server):
    run_command("list")  # fills the metadata cache
    for arguments in (["--help"], ["--version"], ["list"], ["ps", "--port", str(server.port)]):
        command = [sys.executable, "-X", "importtime", "-m", "omlx_lite", *arguments]
        stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
        assert "typer" in modules and not modules & HEAVY_MODULES
