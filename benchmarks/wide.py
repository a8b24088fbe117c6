"""Time every feature through its public interface, at 1x and 10x input size.

The stand-in has two layers, so that model compute does not mask the server's overhead.
"""

import contextlib
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx

from benchmarks import report
from benchmarks.conversation import TOOL, generate_long_chat, generate_text
from benchmarks.launch import launch_omlx_lite
from benchmarks.report import Json
from omlx_lite.cache.block_hash import BLOCK_SIZE, BlockHash, CacheKey
from omlx_lite.storage.database import DATABASE_FILE, Database
from omlx_lite.storage.disk_cache import CACHE_DIRECTORY, DiskCache
from omlx_lite.storage.turn_store import TurnRecord, TurnStore

CHAT_ROUTE, REASONING_ROUTE = "/v1/chat/completions", "/api/cache/reasoning"
GREETING = [{"role": "user", "content": "Hello"}]
Timing = tuple[str, int, float]  # (workload, input size, milliseconds)


def time_function(function: Callable[[], object], num_repeats: int = 5) -> float:
    """Return the median milliseconds per call of `function`, after one warm-up call."""
    function()
    durations = []
    for _ in range(num_repeats):
        start_time = time.perf_counter()
        function()
        durations.append(1000 * (time.perf_counter() - start_time))
    return median(durations)


def time_request(
    client: httpx.Client, path: str, body: Json | None = None, expected_status: int = 200
) -> float:
    content, headers = body and json.dumps(body).encode(), {"content-type": "application/json"}

    def send_request() -> None:
        response = client.request("POST" if body else "GET", path, content=content, headers=headers)
        status = response.status_code
        if status != expected_status or (status == 200 and '"error":{' in response.text):
            raise RuntimeError(f"{path} returned HTTP {status}: {response.text[-300:]}")

    return time_function(send_request)


def build_bodies(client: httpx.Client, chat: list[Json], max_tokens: int) -> dict[str, Json]:
    """Return an equivalent request body for each protocol, keyed by route."""
    messages = [{"role": message["role"], "content": message["content"]} for message in chat]
    token_ids = client.post("/tokenize", json={"messages": messages}).json()["tokens"]
    return {
        CHAT_ROUTE: {"messages": messages, "max_tokens": max_tokens},
        "/v1/messages": {"messages": messages, "max_tokens": max_tokens},
        "/v1/responses": {"input": messages, "max_output_tokens": max_tokens},
        "/v1/completions": {"prompt": token_ids, "max_tokens": max_tokens},
    }


def measure_protocols(temp_directory: Path, scale: int) -> Iterator[Timing]:
    model_directory = report.prepare_model(None, temp_directory)
    with launch_omlx_lite(temp_directory / f"protocols-{scale}", model_directory) as server:
        client = server.client
        chat = generate_long_chat(model_directory, random.Random(scale), 5000 * scale)
        for path, body in build_bodies(client, chat, 1).items():
            yield f"{path}, cached turns", 5 * scale, time_request(client, path, body)
        for stream in (False, True):
            for path, body in build_bodies(client, GREETING, 50 * scale).items():
                workload = f"{path}, {'streaming' if stream else 'non-streaming'} output tokens"
                yield workload, 50 * scale, time_request(client, path, body | {"stream": stream})


def measure_generation_controls(temp_directory: Path, scale: int) -> Iterator[Timing]:
    # Qwen3 emits tool calls as JSON, so a schema can force a long argument.
    model_directory = report.prepare_model(None, temp_directory, template="qwen3")
    max_tokens, num_words = 50 * scale, 7000 * scale
    properties = {"text": {"type": "string", "minLength": 20_000}}
    schema = {"type": "object", "properties": properties, "required": ["text"]}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    write_tool = {"type": "function", "function": {"name": "write", "parameters": schema}}
    no_reasoning = {"reasoning_effort": "none"}
    cases = {
        "greedy": {"temperature": 0},
        "top-k, top-p and penalties": {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
        "top-p only": {"top_p": 0.95},
        "20 top logprobs": {"logprobs": True, "top_logprobs": 20},
        "four choices": {"n": 4},
        "JSON schema": no_reasoning | {"response_format": response_format},
        "long tool argument": no_reasoning | {"tools": [write_tool], "tool_choice": "required"},
    }
    with launch_omlx_lite(temp_directory / f"controls-{scale}", model_directory) as server:
        client = server.client
        for name, options in cases.items():
            body = {"messages": GREETING, "max_tokens": max_tokens, "stream": True} | options
            yield f"{name}, tokens", max_tokens, time_request(client, CHAT_ROUTE, body)
        functions = [TOOL | {"name": f"t{index}"} for index in range(20 * scale)]
        tools = [{"type": "function", "function": function} for function in functions]
        body = {"messages": GREETING, "tools": tools}
        yield "/tokenize, tools", len(tools), time_request(client, "/tokenize", body)
        arguments = json.dumps({"text": generate_text(random.Random(0), num_words)})
        call = {"id": "a", "function": {"name": "write", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done."}]
        body = {"messages": GREETING + turns}
        yield "/tokenize, tool argument words", num_words, time_request(client, "/tokenize", body)


def measure_rejections(temp_directory: Path, scale: int) -> Iterator[Timing]:
    model_directory = report.prepare_model(None, temp_directory)
    num_words, num_messages = 500_000 * scale, 50_000 * scale
    with launch_omlx_lite(temp_directory / f"rejections-{scale}", model_directory) as server:
        time_rejection = partial(time_request, server.client, CHAT_ROUTE, expected_status=400)
        messages = [{"role": "user", "content": generate_text(random.Random(0), num_words)}]
        yield "rejected prompt, words", num_words, time_rejection({"messages": messages})
        messages = GREETING * num_messages
        yield "rejected request, messages", num_messages, time_rejection({"messages": messages})


def measure_stores(temp_directory: Path, scale: int) -> Iterator[Timing]:
    model_directory, rng = report.prepare_model(None, temp_directory), random.Random(0)
    data_directory = temp_directory / f"stores-{scale}/data"
    num_entries, num_files = 10_000 * scale, 5000 * scale
    disk = DiskCache(data_directory / CACHE_DIRECTORY)
    for _ in range(num_files):
        digest = BlockHash(rng.randbytes(32))
        disk.write_entry(CacheKey(digest, digest, BLOCK_SIZE), bytes(64), time.time_ns())
    disk.wait_for_writes()
    with contextlib.closing(Database(data_directory / DATABASE_FILE, 3600)) as database:
        for index in range(num_entries):
            reasoning = generate_text(rng, 200)
            record = TurnRecord(
                f"model-{index % 3}", reasoning=reasoning, public_id=f"call_{index}"
            )
            TurnStore(database).add_record(record)
    start_time = time.perf_counter()
    with launch_omlx_lite(data_directory.parent, model_directory) as server:
        yield "startup, cache files", num_files, 1000 * (time.perf_counter() - start_time)
        client = server.client
        for suffix in ("", "?model=model-1", "?offset=9000", "/call_77"):
            path = REASONING_ROUTE + suffix
            yield f"GET {path}, entries", num_entries, time_request(client, path)
        milliseconds = time_request(client, REASONING_ROUTE, {"toolCallId": "x", "reasoning": "y"})
        yield f"POST {REASONING_ROUTE}, entries", num_entries, milliseconds
        entry_paths = (f"{REASONING_ROUTE}/call_{index}" for index in range(num_entries))
        milliseconds = time_function(lambda: client.delete(next(entry_paths)).raise_for_status())
        yield f"DELETE {REASONING_ROUTE}/ID, entries", num_entries, milliseconds
        body = {"messages": GREETING, "max_tokens": 1}
        yield "one-token chat request, entries", num_entries, time_request(client, CHAT_ROUTE, body)
        for _ in range(20 * scale):
            client.post(CHAT_ROUTE, json=body)
        for path in ("/", "/api/stats", "/api/requests", "/metrics"):
            yield f"GET {path}, completed requests", 20 * scale, time_request(client, path)
    for arguments in (["--help"], ["cache", "info", "--data-dir", data_directory]):
        command = [sys.executable, "-m", "omlx_lite", *arguments]
        run_command = partial(subprocess.run, command, check=True, capture_output=True)
        workload = f"omlx-lite {' '.join(arguments[:2])}, cache files"
        yield workload, num_files, time_function(run_command)


BENCHMARKS = {
    "protocols": measure_protocols,
    "controls": measure_generation_controls,
    "refusals": measure_rejections,
    "stores": measure_stores,
}


def main() -> None:
    options, rows = report.parse_options(__doc__, BENCHMARKS, has_model_option=False), []
    with TemporaryDirectory() as temp_path:
        for name in options.only:
            small, large = (list(BENCHMARKS[name](Path(temp_path), scale)) for scale in (1, 10))
            for (workload, size, ms), (_, _, ms_at_10x) in zip(small, large, strict=True):
                timings = {"ms": ms, "ms at 10x": ms_at_10x, "ratio": ms_at_10x / ms}
                rows.append({"workload": workload, "size": size} | timings)
    report.print_table("Request latency to the last byte, ms", rows)
    report.save_results("wide", None, {"rows": rows})


if __name__ == "__main__":
    main()
