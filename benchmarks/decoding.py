"""Decoding speed: with an MTP head, with prompt lookup, and in batches."""

import inspect
import json
import shutil
import textwrap
import time
import timeit
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate, product
from pathlib import Path
from statistics import median

import mlx.core as mx

from benchmarks.comparison import (
    TEXT_PROMPTS,
    BenchmarkContext,
    build_messages,
    build_row,
    measure_medians,
    send_concurrent_requests,
)
from benchmarks.conversation import Completion, generate_text_by_tokens
from benchmarks.reference import load_reference_model
from benchmarks.report import Json
from benchmarks.servers import BASELINE, OMLX_LITE, PEERS, Baseline, Server, start_server
from benchmarks.standin_head import write_head
from omlx_lite.models.mtp import open_head
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.worker import device

QWEN_SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5}
WRITE_TOOL = {
    "name": "write_file",
    "strict": True,
    "parameters": {"properties": {"content": {"type": "string"}}, "required": ["content"]},
}
# With a forced call, a small model copies only when an earlier turn has shown it how.
EXAMPLE_CODE = "def add(a, b):\n    return a + b\n"


def get_decode_rate(completion: Completion) -> float:
    """Tokens that arrive in one step share a time, but the first token always arrives alone."""
    return (completion.output_tokens - 1) / (completion.chunk_times[-1] - completion.chunk_times[0])


def measure_head(context: BenchmarkContext) -> Iterator[Json]:
    """Times first turns only: a stand-in's later replies repeat, which favours prompt lookup."""
    model_directory, head = context.prepare_model_with_head()
    config = json.loads((model_directory / "config.json").read_text())
    wrong_head = context.create_temp_directory() / "head"
    write_head(wrong_head, config.get("text_config", config), mx.bfloat16, embedding_gain=0)
    variants = {
        "off": {"num_draft_tokens": 0},
        "wrong head": {"draft_model": str(wrong_head)},
        "depth 1": {"draft_model": head, "num_draft_tokens": 1},
    }
    with ExitStack() as stack:
        servers = stack.enter_context(context.start_servers(model_directory, head))
        for name, entry in variants.items():
            directory = context.create_temp_directory()
            server = start_server(OMLX_LITE, model_directory, directory, **entry)
            servers[name] = stack.enter_context(server)

        def send_request(server: Server, prompt: str, max_tokens: int = 160) -> Completion:
            messages = build_messages(prompt)
            return server.send_chat_request(messages, max_tokens=max_tokens, **QWEN_SAMPLING)

        timings = send_request(servers.pop("depth 1"), TEXT_PROMPTS[0]).timings
        acceptance = timings["draft_n_accepted"] / timings["draft_n"]
        for server in servers.values():  # compiles kernels
            send_request(server, TEXT_PROMPTS[0], 80)
        rates = measure_medians(
            servers, lambda *arguments: get_decode_rate(send_request(*arguments)), TEXT_PROMPTS[1:4]
        )
    ratio, target = rates[OMLX_LITE] / rates["mlx_lm.server"], 2.2 if device.is_gpu() else 1.5
    workload = f"A reply with the MTP head at {acceptance:.2f} acceptance, tokens/s"
    yield build_row(workload, rates, ratio, "mlx_lm.server", target)
    ceiling = compute_ceiling(model_directory, Path(head), acceptance)
    workload = f"That reply, where the pass costs allow {ceiling:.2f}x, tokens/s"
    values = {OMLX_LITE: rates[OMLX_LITE], BASELINE: rates["off"] * ceiling}
    yield build_row(workload, values, values[OMLX_LITE] / values[BASELINE], "ceiling", 0.9)
    values = {OMLX_LITE: rates["wrong head"], BASELINE: rates["off"]}
    workload, ratio = "A head that is never accepted, tokens/s", rates["wrong head"] / rates["off"]
    yield build_row(workload, values, ratio, "speculation off", 0.97)


def compute_ceiling(model_directory: Path, head_directory: Path, acceptance: float) -> float:
    """Return the best speed-up that the bare passes of the target and of the head allow."""
    baseline, target = (
        Baseline(model_directory),
        load_reference_model(model_directory).language_model,
    )
    dtype = target.model.norm.weight.dtype
    head = open_head(ModelFiles.from_directory(head_directory), target.args, dtype)
    hidden = mx.ones((1, 1, target.args.hidden_size), dtype)
    compute_logits = target.get("lm_head", target.model.embed_tokens.as_linear)

    def run_head() -> None:
        mx.eval(compute_logits(head.layers[0](head.combine_inputs(hidden, hidden))))

    head_seconds = median(timeit.repeat(run_head, number=1, repeat=9))
    costs = [
        baseline.measure_forward_pass(200, depth + 1) + depth * head_seconds for depth in range(8)
    ]
    expected_counts = accumulate(acceptance**depth for depth in range(8))
    return max(n * costs[0] / cost for n, cost in zip(expected_counts, costs, strict=True))


def measure_prompt_lookup(context: BenchmarkContext) -> Iterator[Json]:
    def measure_rate(runner: Server | Baseline, prompt: str) -> float:
        return get_decode_rate(runner.send_chat_request(build_messages(prompt), max_tokens=96))

    def measure_call_rate(server: Server, source: str) -> float:
        function = {"name": WRITE_TOOL["name"], "arguments": json.dumps({"content": EXAMPLE_CODE})}
        messages = [
            *build_messages(f"Write this code to the file:\n\n{EXAMPLE_CODE}"),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": "Done."},
            *build_messages(f"Write this code to the file:\n\n{source}"),
        ]
        options = {"tools": [{"function": WRITE_TOOL}], "tool_choice": "required"}
        timings = server.send_chat_request(messages, max_tokens=96, **options).timings
        return timings["predicted_per_second"]

    sources = list(
        map(inspect.getsource, (textwrap.indent, json.detect_encoding, shutil.copyfileobj))
    )
    copy_prompts = [f"Repeat this code exactly:\n\n```python\n{source}```" for source in sources]
    cases = (("prose", TEXT_PROMPTS[:5], 0.97), ("copied code", copy_prompts, 3.5))
    model_directory = context.prepare_pretrained_model()
    with context.start_servers(model_directory) as servers:
        runners = servers | {BASELINE: Baseline(model_directory)}
        for label, prompts, target in cases:
            rates = measure_medians(runners, measure_rate, prompts)
            ratio = rates[OMLX_LITE] / rates[BASELINE]
            yield build_row(f"Decoding {label}, tokens/s", rates, ratio, BASELINE, target)
    entry = {} if context.model else {"chat_template": "native"}  # SmolLM2's own has no tools
    with start_server(
        OMLX_LITE, model_directory, context.create_temp_directory(), **entry
    ) as server:
        values = measure_medians({OMLX_LITE: server}, measure_call_rate, sources)
    values[BASELINE] = rates[BASELINE]
    workload = "Decoding copied code in a strict tool call, tokens/s"
    yield build_row(workload, values, values[OMLX_LITE] / values[BASELINE], BASELINE, 3)


def measure_streams(context: BenchmarkContext) -> Iterator[Json]:
    def measure_rate(server: Server, chats: list[list[Json]]) -> float:
        start_time = time.perf_counter()
        completions = send_concurrent_requests(server, chats, max_tokens=64, **QWEN_SAMPLING)
        return sum(c.output_tokens for c in completions) / (time.perf_counter() - start_time)

    def generate_chats(lengths: list[int]) -> list[list[Json]]:
        texts = (generate_text_by_tokens(model_directory, context.rng, n) for n in lengths)
        return [build_messages(text) for text in texts]

    model_directory, head = context.prepare_model_with_head()
    with context.start_servers(model_directory, head) as servers:
        for count, kind in product((8, 16), ("equal", "ragged")):
            lengths = [20] * count if kind == "equal" else [20, 60, 150, 400] * (count // 4)
            rates = measure_medians(servers, measure_rate, [generate_chats(lengths)])
            ratio = rates[OMLX_LITE] / max(rates[peer] for peer in PEERS)
            yield build_row(f"{count} {kind} streams, tokens/s", rates, ratio, "best peer", 1.2)
