"""Send mixed requests from concurrent clients to one server, with disconnects and restarts."""

import contextlib
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from benchmarks import report
from benchmarks.conversation import (
    HISTORY_MODES,
    TOOLS,
    Completion,
    generate_text,
    send_chat_request,
    to_history_message,
)
from benchmarks.launch import ServerProcess, find_free_port, launch_omlx_lite
from benchmarks.reference import generate_reference_text, normalize_output
from benchmarks.report import Json
from benchmarks.standin import StandinConfig, build_standin

NUM_CLIENTS, TIMEOUT_SECONDS = 16, 120
# (cumulative request count, signal) for each shutdown. The first interval is long to expose leaks.
SHUTDOWN_SCHEDULE = [
    (1000, signal.SIGKILL),
    (1250, signal.SIGTERM),
    (1500, signal.SIGKILL),
    (2000, signal.SIGTERM),
]
BUDGET_OPTIONS = ("--memory", "80MB", "--ram-cache", "8MB", "--disk-cache", "32MB")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "additionalProperties": False,
}


class LoadGenerator:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.outcomes: list[str] = []
        self.samples: list[tuple[list[int], Completion]] = []
        self.server_ready = threading.Event()
        self.is_stopped = False
        self.shutdown_count = 0

    def run_client(self, seed: int) -> None:
        rng, history = random.Random(seed), []
        with httpx.Client(base_url=self.url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            while self.server_ready.wait() and not self.is_stopped:
                shutdown_count = self.shutdown_count
                try:
                    outcome = self._send_random_request(client, rng, history)
                except httpx.TimeoutException:
                    outcome = f"FAILURE: timeout after {TIMEOUT_SECONDS} s"
                except (httpx.HTTPError, RuntimeError) as error:
                    if shutdown_count != self.shutdown_count or not self.server_ready.is_set():
                        outcome = "interrupted by a restart"
                    else:
                        outcome = f"FAILURE: {error}"[:200]
                self.outcomes.append(outcome)

    def _send_random_request(
        self, client: httpx.Client, rng: random.Random, history: list[Json]
    ) -> str:
        if (random_value := rng.random()) < 0.6:
            return self._send_chat_turn(client, rng, history)
        text = generate_text(rng, rng.choice((5, 50, 500)))
        chat_body = {"messages": [{"role": "user", "content": text}]}
        if random_value < 0.7:
            body = chat_body | {"stream": rng.random() < 0.5}
            with contextlib.suppress(httpx.TimeoutException):
                client.post("/v1/chat/completions", json=body, timeout=rng.uniform(0.01, 0.3))
            return "client disconnect"
        json_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        name, path, body, expected_status = rng.choice(
            [
                ("Messages", "messages", chat_body, 200),
                ("Responses", "responses", {"input": text}, 200),
                ("completions", "completions", {"prompt": text, "logprobs": 2}, 200),
                ("two choices", "chat/completions", chat_body | {"n": 2}, 200),
                ("schema", "chat/completions", chat_body | {"response_format": json_format}, 200),
                ("invalid request", "chat/completions", chat_body | {"top_p": 7}, 400),
            ]
        )
        response = client.post(f"/v1/{path}", json=body | {"stream": rng.random() < 0.5})
        status = response.status_code
        if status != expected_status or (status == 200 and '"error":{' in response.text):
            raise RuntimeError(f"HTTP {status}: {response.text[-150:]}")
        return name

    def _send_chat_turn(self, client: httpx.Client, rng: random.Random, history: list[Json]) -> str:
        if not history or len(history) > 16:
            system_prompt = generate_text(random.Random(rng.randrange(4)), 200)
            history[:] = [{"role": "system", "content": system_prompt}]
        if tool_calls := history[-1].get("tool_calls"):
            content = generate_text(rng, 30)
            message = {"role": "tool", "tool_call_id": tool_calls[0]["id"], "content": content}
        else:
            content = generate_text(rng, 15) + " USETOOL" * rng.randrange(2)
            message = {"role": "user", "content": content}
        body, token_ids = {"messages": [*history, message], "tools": TOOLS}, None
        if rng.random() < 0.05:
            token_ids = client.post("/tokenize", json=body).raise_for_status().json()["tokens"]
        completion = send_chat_request(client, **body)
        history += [message, to_history_message(completion, rng.choice(list(HISTORY_MODES)))]
        if token_ids:
            self.samples.append((token_ids, completion))
        return f"chat turn, {completion.cache_report['tier'] or 'no'} hit"


def read_resource_usage(server: ServerProcess, data_directory: Path) -> Json:
    stats, disk_bytes = server.client.get("/api/stats").json(), 0
    for file in data_directory.glob("kv-cache-*/*"):
        with contextlib.suppress(FileNotFoundError):
            disk_bytes += file.stat().st_size
    sizes = {
        "process RSS": psutil.Process(server.popen.pid).memory_info().rss,
        "MLX arrays": stats["memory"]["mlx_active"],
        "disk cache": disk_bytes,
        "database": (data_directory / "reasoning.db").stat().st_size,
    }
    return {f"{name}, MB": size / 2**20 for name, size in sizes.items()}


def run_soak_test(model_directory: Path, temp_directory: Path) -> tuple[LoadGenerator, list[Json]]:
    port = find_free_port()
    load, usage_rows = LoadGenerator(port), []
    server_options = (model_directory, *BUDGET_OPTIONS)
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        futures = [pool.submit(load.run_client, seed) for seed in range(NUM_CLIENTS)]
        try:
            for request_count, shutdown_signal in SHUTDOWN_SCHEDULE:
                with launch_omlx_lite(temp_directory, *server_options, port=port) as server:
                    load.server_ready.set()
                    while len(load.outcomes) < request_count and not any(f.done() for f in futures):
                        time.sleep(0.5)
                        bucket = {"requests": len(load.outcomes) // 250 * 250}
                        usage = read_resource_usage(server, temp_directory / "data")
                        usage_rows.append(bucket | usage)
                    load.server_ready.clear()
                    load.shutdown_count += 1
                    server.popen.send_signal(shutdown_signal)
                    server.popen.wait(TIMEOUT_SECONDS)
        finally:
            load.is_stopped = True
            load.server_ready.set()
    for future in futures:
        future.result()
    return load, usage_rows


def matches_reference(model_directory: Path, token_ids: list[int], completion: Completion) -> bool:
    expected = generate_reference_text(model_directory, token_ids, completion.output_tokens)
    return normalize_output(completion) == normalize_output(expected)


def main() -> None:
    with TemporaryDirectory() as temp_path:
        temp_directory, start_time = Path(temp_path), time.monotonic()
        config = StandinConfig("qwen3_5_think", think=24, answer=10)
        model_directory = build_standin(temp_directory / "model", config)
        load, usage_rows = run_soak_test(model_directory, temp_directory)
        elapsed_seconds = time.monotonic() - start_time
        match_count = sum(matches_reference(model_directory, *sample) for sample in load.samples)
        traceback_count = (temp_directory / "server.log").read_text().count("Traceback")
    outcomes = Counter(load.outcomes)
    outcome_rows = [{"outcome": name, "requests": count} for name, count in outcomes.most_common()]
    report.print_table("Outcomes", outcome_rows)
    peaks = [
        {key: max(r[key] for r in usage_rows if r["requests"] == bucket) for key in usage_rows[0]}
        for bucket in dict.fromkeys(row["requests"] for row in usage_rows)
    ]
    report.print_table("Peak resource usage per 250 requests", peaks)
    failure_count = sum(outcome.startswith("FAILURE") for outcome in load.outcomes)
    totals = {
        "requests": len(load.outcomes),
        "seconds": elapsed_seconds,
        "failures": failure_count,
        "tracebacks": traceback_count,
        "sampled": len(load.samples),
        "equal to reference": match_count,
    }
    report.print_table("Totals", [totals])
    report.save_results("soak", None, totals | {"outcomes": outcomes, "peaks": peaks})
    sys.exit(bool(failure_count or traceback_count) or match_count < len(load.samples))


if __name__ == "__main__":
    main()
