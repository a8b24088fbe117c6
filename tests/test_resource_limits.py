"""Large input under a cap on memory and CPU time, and the exit status after a crash."""

import json
import re
import resource
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import launch
from benchmarks.conversation import load_tokenizer
from omlx_lite.chat.tokenizer import SLICE_CHARS, Tokenizer
from tests.harness import assistant_message, generate_text, user_message
from tests.samples import GREETING

MB = 2**20


@pytest.fixture(scope="module")
def process(tmp_path_factory, standin):
    with launch.launch_omlx_lite(
        tmp_path_factory.mktemp("limits"), standin(context=262144)
    ) as server:
        yield server


def post_with_limits(process, route, body, max_bytes, max_cpu_seconds):
    """The kernel kills the server past the CPU limit. Memory is its peak resident size."""
    pid, content = process.popen.pid, json.dumps(body, ensure_ascii=False).encode()

    def read_status_bytes(name):
        return 1024 * int(
            re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        )

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    initial_bytes = read_status_bytes("VmRSS")
    cpu_seconds = sum(psutil.Process(pid).cpu_times()[:2])
    resource.prlimit(pid, resource.RLIMIT_CPU, (int(cpu_seconds) + 1 + max_cpu_seconds, -1))
    response = process.client.post(
        route, content=content, headers={"content-type": "application/json"}
    )
    assert read_status_bytes("VmHWM") - initial_bytes < max_bytes
    return response


needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")


@needs_proc
def test_counting_a_large_log_takes_little_memory(process):
    body = {"messages": [user_message(generate_text(700_000)[: 4 * MB])]}
    response = post_with_limits(process, "/v1/messages/count_tokens", body, 150 * MB, 30)
    assert response.json()["input_tokens"] > 900_000


@needs_proc
@pytest.mark.parametrize(
    "create_body",
    [
        lambda text: {"messages": [user_message(text)]},
        lambda text: {"messages": [*GREETING, assistant_message("a", reasoning=text), *GREETING]},
        lambda text: {
            "messages": GREETING,
            "tools": [{"function": {"name": "f", "description": text}}],
        },
    ],
    ids=["message", "reasoning", "tool"],
)
def test_oversized_text_with_an_emoji_is_refused_without_copies(process, create_body):
    body = create_body("word " * (59 * MB // 5) + "🐢")
    response = post_with_limits(process, "/v1/chat/completions", body, 500 * MB, 10)
    assert response.json()["error"]["code"] == "context_length_exceeded"


@needs_proc
@pytest.mark.parametrize(("num_messages", "status"), [(500_000, 400), (2_500_000, 413)])
def test_too_many_messages_are_refused(process, num_messages, status):
    body = {"messages": GREETING * num_messages}
    assert (
        post_with_limits(process, "/v1/chat/completions", body, 250 * MB, 10).status_code == status
    )


@pytest.mark.parametrize("unit", ["", "12345 ", "龜の,", "a1+/", "\n\n  \t"])
def test_slices_of_long_text_encode_as_the_whole(standin, unit):
    text = (unit * SLICE_CHARS or generate_text(SLICE_CHARS))[: 3 * SLICE_CHARS + 7]
    assert Tokenizer(standin()).encode_text(text) == load_tokenizer(standin()).encode(text)


def test_engine_crash_exits_with_a_nonzero_status(tmp_path, standin):
    script = (
        "from omlx_lite.engine.core import EngineCore; from omlx_lite.cli.main import main;"
        "EngineCore.clear_cache = lambda self: setattr(self, 'run_step', None); main()"
    )
    command = [sys.executable, "-c", script, "serve", standin(), "--data-dir", tmp_path / "data"]
    with launch.launch_server(command, tmp_path) as server:
        server.client.delete("/api/cache")
        assert server.popen.wait(20) == 1
    assert "omlx-lite: The engine crashed" in server.log_path.read_text()
