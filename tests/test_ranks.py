"""Two ranks on loopback, each in a process of its own, against one process."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.conversation import count_new_tokens, send_chat_request, to_history_message
from benchmarks.rank_group import launch_two_ranks
from omlx_lite.config import ModelConfig
from tests.harness import generate_text, user_message, wait_until
from tests.images import create_image, image_part

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
FORMAT = {
    "type": "json_schema",
    "json_schema": {"schema": SCHEMA | {"additionalProperties": False}},
}


def create_command(directory, *arguments):
    return [
        sys.executable,
        "-m",
        "omlx_lite",
        "serve",
        "--data-dir",
        directory / "data",
        *arguments,
    ]


def test_two_ranks_equal_one_process_through_a_restart_a_lost_file_and_a_kill(
    serve, standin, standin_with_head, tmp_path
):
    target, head = standin_with_head(vision=True, think=20)
    entries = {
        "qwen": {"source": str(target), "draft_model": str(head), "num_draft_tokens": 2},
        "dense": {"source": str(standin(arch="dense", mlp=8192)), "kv_bits": 8},
        "moe": {"source": str(standin(arch="moe", bits=4))},
    }
    (tmp_path / "models.yaml").write_text(json.dumps({"models": entries}))
    single = serve(target, extra_models={n: ModelConfig(**entries[n]) for n in ("dense", "moe")})

    def check_chat(server, messages, **options):
        completion = send_chat_request(server.client, messages, **options)
        assert completion.output == single.send_chat_request(messages, **options).output
        return completion

    def continue_chat(server):
        messages.extend([to_history_message(completions[-1], "drop"), user_message("More")])
        completions.append(check_chat(server, messages))
        return completions[-1].prompt_tokens - completions[-1].cached_tokens

    num_new_tokens = count_new_tokens(target, [user_message("More")])
    messages = [
        user_message([{"type": "text", "text": generate_text(200)}, image_part(create_image())])
    ]
    with launch_two_ranks(create_command(tmp_path), tmp_path) as (server, follower):
        completions = [check_chat(server, messages)]
        assert continue_chat(server) == num_new_tokens
        assert completions[-1].timings["draft_n_accepted"] > 10
        requests = [
            {"response_format": FORMAT},
            {"temperature": 1, "seed": 1},
            {"model": "moe", "max_tokens": 12},
            {"model": "dense", "max_tokens": 12},
        ]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda r: check_chat(server, [user_message("Hi")], **r), requests))
        sizes, full_sizes = (
            {model["name"]: model["bytes"] for model in client.get("/api/stats").json()["models"]}
            for client in (server.client, single.http)
        )
        assert sizes["dense"] < 0.65 * full_sizes["dense"]  # the embedding is not divided
        (process := psutil.Process(follower.pid)).cpu_percent()
        time.sleep(0.5)
        assert process.cpu_percent() < 10
    assert (server.popen.returncode, follower.returncode) == (0, 0)

    with launch_two_ranks(create_command(tmp_path), tmp_path) as (server, follower):
        assert continue_chat(server) == num_new_tokens
        assert completions[-1].cache_report["tier"] == "disk"
        server.client.post("/api/models/unload", json={}).raise_for_status()
        wait_until(
            lambda: (
                len(list(tmp_path.glob("data/rank-1/*/*.kv")))
                == len(list(tmp_path.glob("data/*/*.kv")))
            )
        )
        for path in tmp_path.glob("data/rank-1/*/*.kv"):
            path.write_bytes(b"")
        assert continue_chat(server) > 200  # rank 0 still has its files
        server.client.delete("/api/cache").raise_for_status()
        assert not list(tmp_path.rglob("*.kv"))

        endless = {"max_tokens": 100_000, "logit_bias": {"8002": -100}}
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(send_chat_request, server.client, [user_message("Hi")], **endless)
            wait_until(
                lambda: any(
                    r["output_tokens"] for r in server.client.get("/api/stats").json()["running"]
                )
            )
            follower.kill()
            with pytest.raises(RuntimeError, match="rank 1 was lost"):
                future.result(30)
        assert server.popen.wait(30) == 1


@pytest.mark.parametrize("difference", ["The weights in .* differ", "mlx-lm is .* 0.0 on rank 1"])
def test_different_weights_or_versions_are_refused_at_start(standin, tmp_path, difference):
    command, follower_command = (create_command(tmp_path, standin(seed=seed)) for seed in (0, 1))
    if "mlx-lm" in difference:
        (metadata_directory := tmp_path / "site/mlx_lm-0.0.dist-info").mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Name: mlx-lm\nVersion: 0.0\n")
        search_path = f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}"
        follower_command = ["env", f"PYTHONPATH={search_path}", *command]
    with (
        pytest.raises(RuntimeError, match=f"status 1 (?s:.*){difference}"),
        launch_two_ranks(command, tmp_path, follower_command=follower_command),
    ):
        pass
    assert re.search(difference, (tmp_path / "follower.log").read_text())
