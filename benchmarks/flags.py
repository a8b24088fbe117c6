"""Measure the benefit and cost of each cache setting through the HTTP endpoint."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import httpx

from benchmarks import plots, report
from benchmarks.conversation import (
    SCENARIOS,
    TEMPLATES,
    format_scenario,
    generate_long_chat,
    generate_text,
    run_conversation,
    send_chat_request,
    to_history_message,
    wait_until_idle,
)
from benchmarks.launch import launch_omlx_lite
from benchmarks.report import Json
from omlx_lite.cli.bench.flags import (
    FLAG_COMBINATIONS,
    ConversationSize,
    measure_requests,
    summarize_requests,
)
from omlx_lite.cli.bench.profile import measure_profile
from omlx_lite.cli.bench.report import format_flags_table
from omlx_lite.cli.bench.server import start_bench_server
from omlx_lite.config import ModelConfig

NUM_REPEATS = 3
NUM_RESUMED_TOKENS = 30_000


def serve_settings(
    model_directory: Path, temp_directory: Path, settings: list[Json]
) -> Iterator[tuple[httpx.Client, str, Json]]:
    """Serve one model entry per setting, and yield (client, model name, setting) for each."""
    models = {
        f"setting-{index}": {"source": str(model_directory)} | setting
        for index, setting in enumerate(settings)
    }
    config_path = temp_directory / "settings.yaml"
    config_path.write_text(json.dumps({"models": models}))
    with launch_omlx_lite(temp_directory, "--config", config_path, "--disk-cache", 0) as server:
        for model_name, setting in zip(models, settings, strict=True):
            yield server.client, model_name, setting


def measure_conversation(
    client: httpx.Client,
    model_directory: Path,
    model_name: str,
    num_tool_calls: int,
    history_mode: str,
    **options: object,
) -> list[Json]:
    """Clear the cache, run a conversation, and return one row of metrics per request."""
    client.delete("/api/cache").raise_for_status()
    initial_prefill_ahead_tokens = wait_until_idle(client)["prefill_ahead"]["tokens"]
    options |= {"model": model_name, "pause": lambda: None}
    completions = run_conversation(client, model_directory, num_tool_calls, history_mode, **options)
    rows: list[Json] = []
    for completion in completions:
        stats = wait_until_idle(client)
        prefill_ahead_tokens = stats["prefill_ahead"]["tokens"] - initial_prefill_ahead_tokens
        rows.append(
            {
                "prompt tokens": completion.prompt_tokens,
                # Every token of the first prompt is new.
                "recomputed tokens": completion.num_recomputed_tokens if rows else 0,
                "TTFT, ms": completion.ttft * 1000,
                "prefill-ahead tokens": prefill_ahead_tokens,
            }
        )
    return rows


def measure_store_rule(model: str | None, temp_directory: Path) -> list[Json]:
    """The first part of `omlx-lite bench`, at full size and with no time limit."""
    model_directory = report.prepare_model(model, temp_directory, template="qwen3_8", layers=8)
    with start_bench_server(ModelConfig(source=str(model_directory))) as server:
        profile = measure_profile(server, server.open_models())
        rows = measure_requests(server, profile, ConversationSize(), NUM_REPEATS)
    report.print_table("Per-request metrics", rows)
    print("\nMean of follow-up requests, and final cache size\n")
    print(format_flags_table(summarize_requests(rows)))
    report.RESULTS_DIRECTORY.mkdir(exist_ok=True)
    title = f"The store rule's flags, on {model or 'a stand-in model with the Qwen3.8 template'}"
    plots.plot_by_request(rows, title, report.RESULTS_DIRECTORY / "flags.png")
    return rows


def measure_replay(model: str | None, temp_directory: Path) -> list[Json]:
    settings = [
        {"replay_reasoning": replay, "prefill_ahead": prefill_ahead}
        for replay, prefill_ahead in FLAG_COMBINATIONS
    ]
    rows: list[Json] = []
    for title, template in {model: ""}.items() if model else TEMPLATES.items():
        standin_options = {"template": template, "layers": 8, "think": 200, "answer": 75}
        model_directory = report.prepare_model(model, temp_directory, **standin_options)
        for client, name, setting in serve_settings(model_directory, temp_directory, settings):
            for num_tool_calls, history_mode in SCENARIOS:
                requests = measure_conversation(
                    client, model_directory, name, num_tool_calls, history_mode, seed=1, turns=2
                )
                store_stats = client.get("/api/cache/reasoning?limit=0").json()["stats"]
                metrics = {
                    "recomputed tokens": sum(row["recomputed tokens"] for row in requests[1:]),
                    "TTFT, ms": mean(row["TTFT, ms"] for row in requests[1:]),
                    "last prompt tokens": requests[-1]["prompt tokens"],
                    "prefill-ahead tokens": requests[-1]["prefill-ahead tokens"],
                    "database, KB": store_stats["sizeBytes"] / 1024,
                }
                scenario = format_scenario(num_tool_calls, history_mode)
                rows.append({"template": title, "scenario": scenario} | setting | metrics)
    order = [(row["template"], row["scenario"]) for row in rows]
    rows.sort(key=lambda row: order.index((row["template"], row["scenario"])))
    report.print_table("Replay and prefill-ahead, over two user turns", rows)
    return rows


def measure_resume(model: str | None, temp_directory: Path) -> list[Json]:
    model_directory = report.prepare_model(model, temp_directory, template="qwen3_8", layers=8)
    rng, server_directory = random.Random(2), temp_directory / "resume"
    messages = generate_long_chat(model_directory, rng, NUM_RESUMED_TOKENS)
    with launch_omlx_lite(server_directory, model_directory) as server:
        messages += [to_history_message(send_chat_request(server.client, messages), "drop")]
    messages += [{"role": "user", "content": generate_text(rng, 20)}]
    with launch_omlx_lite(server_directory, model_directory) as server:
        warm = send_chat_request(server.client, messages)
    with launch_omlx_lite(server_directory, model_directory, "--disk-cache", 0) as server:
        cold = send_chat_request(server.client, messages)
    row = {
        "prompt tokens": warm.prompt_tokens,
        "cached tokens": warm.cached_tokens,
        "tier": warm.cache_report["tier"],
        "warm TTFT, s": warm.ttft,
        "cold TTFT, s": cold.ttft,
        "speedup": cold.ttft / warm.ttft,
        "identical output": warm.output == cold.output,
    }
    report.print_table("The next turn after a restart", [row])
    return [row]


BENCHMARKS = {"store_rule": measure_store_rule, "replay": measure_replay, "resume": measure_resume}


def main() -> None:
    options = report.parse_options(__doc__, BENCHMARKS)
    with TemporaryDirectory() as temp_path:
        results = {name: BENCHMARKS[name](options.model, Path(temp_path)) for name in options.only}
    report.save_results("flags", options.model, results)


if __name__ == "__main__":
    main()
