"""Compare omlx-lite with mlx_lm.server, rapid-mlx and an in-process mlx-lm baseline."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, mean, median
from tempfile import TemporaryDirectory

from benchmarks import decoding, report
from benchmarks.comparison import (
    COLUMNS,
    TEXT_PROMPTS,
    TURN_DELAY_SECONDS,
    BenchmarkContext,
    build_messages,
    build_row,
    compare_with_best_peer,
    measure_medians,
    send_concurrent_requests,
)
from benchmarks.conversation import (
    SCENARIOS,
    TEMPLATES,
    Completion,
    count_new_tokens,
    format_scenario,
    generate_long_chat,
    generate_text,
    generate_text_by_tokens,
    run_conversation,
    to_history_message,
)
from benchmarks.report import Json
from benchmarks.servers import (
    BASELINE,
    OMLX_LITE,
    PEERS,
    Baseline,
    Server,
    start_all_servers,
    start_server,
)


def measure_follow_up_ttft(context: BenchmarkContext) -> Iterator[Json]:
    rows = context.scenario_rows
    for title, template in {context.model: ""}.items() if context.model else TEMPLATES.items():
        model_directory = context.prepare_model(template)
        baseline = Baseline(model_directory)
        with context.start_servers(model_directory) as servers:
            for num_tool_calls, history_mode in SCENARIOS:
                scenario = format_scenario(num_tool_calls, history_mode)
                row: Json = {"template": title, "scenario": scenario}
                for name, server in servers.items():
                    _, *follow_ups = run_conversation(
                        server.process.client,
                        model_directory,
                        num_tool_calls,
                        history_mode,
                        seed=history_mode,
                        turns=2 if num_tool_calls else 3,
                        pause=lambda: time.sleep(TURN_DELAY_SECONDS),
                        **server.request_options,
                    )
                    row[name] = 1000 * mean(completion.ttft for completion in follow_ups)
                    time.sleep(TURN_DELAY_SECONDS)
                    if name == OMLX_LITE:
                        baseline_times = [time_new_tokens(baseline, c) for c in follow_ups]
                rows.append(row | {BASELINE: 1000 * mean(baseline_times)})
    workload = "TTFT of follow-up requests, ms"
    report.print_table(workload, rows)
    means = {name: geometric_mean(row[name] for row in rows) for name in COLUMNS}
    speedups = [min(row[peer] for peer in PEERS) / row[OMLX_LITE] for row in rows]
    yield build_row(workload, means, geometric_mean(speedups), "best peer per scenario", 2.5)
    worst_row = rows[speedups.index(min(speedups))]
    yield compare_with_best_peer("Follow-up TTFT in omlx-lite's worst scenario, ms", worst_row, 1.3)
    workload = "Follow-up TTFT versus one forward pass over the new tokens, ms"
    yield build_row(workload, means, means[BASELINE] / means[OMLX_LITE], BASELINE, 1 / 1.05)


def time_new_tokens(baseline: Baseline, completion: Completion) -> float:
    """Return the seconds that `baseline` takes for only the new tokens of `completion`."""
    num_new_tokens = completion.num_new_tokens
    return baseline.measure_forward_pass(completion.prompt_tokens - num_new_tokens, num_new_tokens)


def measure_cold_prefill(context: BenchmarkContext) -> Iterator[Json]:
    def measure_throughput(runner: Server | Baseline, messages: list[Json]) -> float:
        completion = runner.send_chat_request(messages, max_tokens=2)
        return completion.prompt_tokens / completion.ttft

    model_directory = context.prepare_model()
    with context.start_servers(model_directory) as servers:
        runners = servers | {BASELINE: Baseline(model_directory)}
        for num_tokens, num_repeats in ((400, 15), (4000, 5), (16_000, 1)):
            system_prompts = [
                generate_text_by_tokens(model_directory, context.rng, num_tokens)
                for _ in range(num_repeats)
            ]
            chats = [build_messages("Go on.", system_prompt) for system_prompt in system_prompts]
            throughputs = measure_medians(runners, measure_throughput, chats)
            workload = f"Cold prefill of {num_tokens:,} tokens, tokens/s"
            ratio = throughputs[OMLX_LITE] / throughputs[BASELINE]
            yield build_row(workload, throughputs, ratio, BASELINE, 0.97)


def measure_shared_prefix(context: BenchmarkContext) -> Iterator[Json]:
    model_directory, temp_directory = context.prepare_model(), context.create_temp_directory()
    system_prompt = generate_text_by_tokens(model_directory, context.rng, 4000)

    def measure_ttft(server: Server, user_prompt: str) -> float:
        messages = build_messages(user_prompt, system_prompt)
        return 1000 * server.send_chat_request(messages, max_tokens=2).ttft

    with start_all_servers(model_directory, temp_directory) as servers:
        cold_ttft = measure_ttft(servers[OMLX_LITE], "Hello")
        measure_medians(servers, measure_ttft, ["Good morning"])
        warm_ttfts = measure_medians(servers, measure_ttft, TEXT_PROMPTS[:5])
        workload = "New chat on a 4,000-token system prompt, ms"
        yield build_row(workload, warm_ttfts, cold_ttft / warm_ttfts[OMLX_LITE], "cold", 10)

        prefix, prefilled_tokens = generate_text_by_tokens(model_directory, context.rng, 4000), {}
        chats = [build_messages(f"{prefix}\n\n{prompt}") for prompt in TEXT_PROMPTS]
        for name, server in servers.items():
            completions = send_concurrent_requests(server, chats, max_tokens=2)
            prefilled_tokens[name] = sum(c.prompt_tokens - c.cached_tokens for c in completions)
        workload = "Eight cold requests with one prefix, tokens prefilled"
        ratio = completions[0].prompt_tokens / prefilled_tokens[OMLX_LITE]
        yield build_row(workload, prefilled_tokens, ratio, "one prompt", 0.9)
    with start_all_servers(model_directory, temp_directory) as servers:
        warm_ttfts = measure_medians(servers, measure_ttft, TEXT_PROMPTS[-1:])
        workload = "New chat on that system prompt after a restart, ms"
        yield build_row(workload, warm_ttfts, cold_ttft / warm_ttfts[OMLX_LITE], "cold", 10)


def measure_latency_during_prefill(context: BenchmarkContext) -> Iterator[Json]:
    model_directory, ttfts, max_latencies = context.prepare_model(), {}, {}
    long_chat = build_messages(generate_text_by_tokens(model_directory, context.rng, 16_000))
    stream_chat, short_chat = map(build_messages, TEXT_PROMPTS[:2])
    with (
        context.start_servers(model_directory) as servers,
        ThreadPoolExecutor(2) as pool,
    ):
        for name, server in servers.items():
            stream_future = pool.submit(server.send_chat_request, stream_chat, max_tokens=200)
            time.sleep(0.3)
            prefill_future = pool.submit(server.send_chat_request, long_chat, max_tokens=2)
            time.sleep(5)
            ttfts[name] = 1000 * server.send_chat_request(short_chat, max_tokens=2).ttft
            chunk_times = stream_future.result().chunk_times
            max_latencies[name] = 1000 * max(end - start for start, end in pairwise(chunk_times))
            prefill_future.result()
    yield compare_with_best_peer("Short request during a 16,000-token prefill, ms", ttfts, 1)
    workload = "Maximum inter-token latency during that prefill, ms"
    yield compare_with_best_peer(workload, max_latencies, 1)


def measure_overhead(context: BenchmarkContext) -> Iterator[Json]:
    """TTFT includes a forward pass over about 15 new tokens, which is too noisy to subtract."""
    model_directory, ttfts = context.prepare_model(layers=2, think=20, answer=20), {}
    initial_messages = generate_long_chat(model_directory, context.rng, 100_000)
    for name in (OMLX_LITE, *PEERS):
        with start_server(name, model_directory, context.create_temp_directory()) as server:
            messages, completions = initial_messages, [server.send_chat_request(initial_messages)]
            for prompt in ("Why?", "How?", "When?", "Where?", "Who?"):
                time.sleep(TURN_DELAY_SECONDS)
                history_message = to_history_message(completions[-1], "echo")
                messages = [*messages, history_message, *build_messages(prompt)]
                completions.append(server.send_chat_request(messages))
            ttfts[name] = 1000 * median(completion.ttft for completion in completions[1:])
    completions[-1].num_new_tokens = count_new_tokens(model_directory, messages[-1:])
    ttfts[BASELINE] = 1000 * time_new_tokens(Baseline(model_directory), completions[-1])
    yield compare_with_best_peer("Next turn of a cached 100,000-token chat, ms", ttfts, 2)


def measure_memory(context: BenchmarkContext) -> Iterator[Json]:
    model_directory = context.prepare_model()
    system_prompt = generate_text_by_tokens(model_directory, context.rng, 8000)
    chats = [build_messages(generate_text(context.rng, 20), system_prompt) for _ in range(16)]

    def measure_retained_mb(name: str, *flags: object) -> float:
        with start_server(name, model_directory, context.create_temp_directory(), *flags) as server:
            initial_bytes = server.read_active_memory()
            for messages in chats:
                server.send_chat_request(messages)
            time.sleep(TURN_DELAY_SECONDS)
            return (server.read_active_memory() - initial_bytes) / 2**20

    sizes = {name: measure_retained_mb(name) for name in (OMLX_LITE, *PEERS)}
    yield compare_with_best_peer("16 chats on an 8,000-token system prompt, MB", sizes, 4)
    # The peers' default cache capacity is below len(chats).
    flags = {"mlx_lm.server": "--prompt-cache-size", "rapid-mlx": "--hybrid-cache-entries"}
    sizes |= {name: measure_retained_mb(name, flags[name], len(chats)) for name in PEERS}
    yield compare_with_best_peer("16 chats, with 16 cache entries for each peer, MB", sizes, 4)


BENCHMARKS = {
    "later_turns": measure_follow_up_ttft,
    "cold_prefill": measure_cold_prefill,
    "shared_prefix": measure_shared_prefix,
    "head": decoding.measure_head,
    "decoding": decoding.measure_prompt_lookup,
    "streams": decoding.measure_streams,
    "beside_prefill": measure_latency_during_prefill,
    "overhead": measure_overhead,
    "memory": measure_memory,
}


def main() -> None:
    options, all_rows = report.parse_options(__doc__, BENCHMARKS), []
    with TemporaryDirectory() as temp_path:
        context = BenchmarkContext(options.model, options.head, Path(temp_path))
        for name in options.only:
            rows = [
                row | {"meets target": row["ratio"] >= row["target"]}
                for row in BENCHMARKS[name](context)
            ]
            report.print_table(name, rows)
            all_rows += rows
    report.print_table("Summary. A ratio above 1 means that omlx-lite performs better.", all_rows)
    scenario_rows = context.scenario_rows
    report.save_results("peers", options.model, {"rows": all_rows, "scenarios": scenario_rows})
    if scenario_rows:
        from benchmarks import plots  # only this result needs matplotlib

        title = f"Follow-up TTFT on {options.model or 'a stand-in model'}: lower is better"
        plot_path = report.RESULTS_DIRECTORY / "peers.png"
        plots.plot_by_scenario(scenario_rows, COLUMNS, title, plot_path)


if __name__ == "__main__":
    main()
