"""`preserve_thinking` and `cache_reasoning_output`, on against off, over whole conversations."""

import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product
from statistics import mean, median
from typing import NamedTuple

from omlx_lite.cli.bench.profile import TOOL, ModelProfile
from omlx_lite.cli.bench.repetition import TIME_MARGIN, repeat_cases
from omlx_lite.cli.bench.server import STORE_ENTRIES, BenchServer
from omlx_lite.cli.bench.text import generate_text
from omlx_lite.types import Json

# Whether each reply is a tool call. One more request follows, for its first token alone.
WORKLOADS = {"chat": (False, False, False), "tool loop": (True, True, False)}
FLAG_COMBINATIONS = list(product((True, False), repeat=2))
MESSAGE_WORDS = 16  # in a question or a tool result
MESSAGE_OVERHEAD_TOKENS = 20  # the instruction and the template's tags
CALL_TOKENS, MAX_CALL_TOKENS = 30, 128


class Case(NamedTuple):
    workload: str
    preserve_thinking: bool
    cache_reasoning_output: bool


@dataclass(frozen=True)
class ConversationSize:
    system_words: int = 600
    thinking_budget: int = 400
    answer_tokens: int = 150


def list_workloads(profile: ModelProfile) -> list[str]:
    has_tools = profile.num_tool_tokens is not None
    return [name for name, replies in WORKLOADS.items() if has_tools or not any(replies)]


def choose_size(profile: ModelProfile, seconds: float) -> ConversationSize:
    """Return the largest size that fits the context, and whose cases can run once in `seconds`."""
    for percentage in range(100, 1, -1):
        size = ConversationSize(*(n * percentage // 100 for n in vars(ConversationSize()).values()))
        counts = [_count_tokens(profile, size, name) for name in list_workloads(profile)]
        # At worst, the output is prefilled again in the next prompt.
        seconds_per_setting = sum(profile.estimate_seconds(*count) for count in counts)
        fits_context = max(count[0] for count in counts) < 0.8 * profile.max_model_len
        if fits_context and len(FLAG_COMBINATIONS) * seconds_per_setting < TIME_MARGIN * seconds:
            break
    return size


def _count_tokens(profile: ModelProfile, size: ConversationSize, name: str) -> tuple[float, int]:
    """Estimate the tokens in a workload's last prompt, and in its replies."""
    replies, reasoning = WORKLOADS[name], size.thinking_budget * profile.has_reasoning
    output = sum(
        reasoning + (CALL_TOKENS if is_call else size.answer_tokens) for is_call in replies
    )
    num_messages = len(replies) + 1
    text = profile.tokens_per_word * (size.system_words + num_messages * MESSAGE_WORDS)
    tools = (profile.num_tool_tokens or 0) * any(replies)
    return text + num_messages * MESSAGE_OVERHEAD_TOKENS + tools + output, output


def measure_requests(
    server: BenchServer, profile: ModelProfile, size: ConversationSize, max_runs: int
) -> list[Json]:
    """Return a row for each request of each case, with the median TTFT of its runs."""
    cases = [Case(name, *flags) for name in list_workloads(profile) for flags in FLAG_COMBINATIONS]
    results = repeat_cases(
        server,
        "Cache settings",
        cases,
        lambda case: list(_run_conversation(server, case, size, profile.has_reasoning)),
        max_runs,
    )
    return [
        case._asdict()
        | {"request": number, "runs": len(samples), **samples[0]}
        | {"ttft_ms": median(sample["ttft_ms"] for sample in samples)}
        for case, runs in results.items()
        for number, samples in enumerate(zip(*runs, strict=True), 1)
    ]


def summarize_requests(rows: list[Json]) -> list[Json]:
    """Return each case's means over the requests after the first, and its final cache size."""
    summary = []
    for case, group in groupby(rows, lambda row: Case(*(row[name] for name in Case._fields))):
        _, *follow_ups = group
        fields = ("prompt_tokens", "cached_tokens", "prefilled_tokens")
        summary.append(
            case._asdict()
            | {field: round(mean(row[field] for row in follow_ups)) for field in fields}
            | {"ttft_ms": mean(row["ttft_ms"] for row in follow_ups)}
            | {field: follow_ups[-1][field] for field in ("stored_bytes", "runs")}
        )
    return summary


def _run_conversation(
    server: BenchServer, case: Case, size: ConversationSize, has_reasoning: bool
) -> Iterator[Json]:
    """Like most agents, this client sends the reasoning back."""
    server.send_request("DELETE", "/api/cache")  # so that the cache's size is this run's
    rng, replies = random.Random(case.workload), WORKLOADS[case.workload]
    thinking_budget = size.thinking_budget * has_reasoning
    options: Json = {
        "temperature": 0,
        "cache_salt": uuid.uuid4().hex,
        "chat_template_kwargs": {"preserve_thinking": case.preserve_thinking},
        **({"thinking_budget": thinking_budget} if has_reasoning else {}),
        **({"tools": [TOOL], "parallel_tool_calls": False} if any(replies) else {}),
    }
    messages: list[Json] = [{"role": "system", "content": generate_text(rng, size.system_words)}]
    instruction = "Read both files, then explain: " if any(replies) else "Explain in detail: "
    for index, is_call in enumerate([*replies, False]):
        text = generate_text(rng, MESSAGE_WORDS)
        if calls := messages[-1].get("tool_calls"):
            messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": text})
        else:
            messages.append({"role": "user", "content": instruction + text})
        if any(replies):
            options["tool_choice"] = "required" if is_call else "none"
        # The think block's closing tag and its whitespace take a few tokens.
        max_tokens = thinking_budget + 8 + (MAX_CALL_TOKENS if is_call else size.answer_tokens)
        options["max_tokens"] = max_tokens if index < len(replies) else 1
        model = STORE_ENTRIES[case.cache_reasoning_output]
        reply = server.send_chat_request(model, messages, **options)
        messages.append(reply.message)
        yield {
            "prompt_tokens": reply.prompt_tokens,
            "cached_tokens": reply.cached_tokens,
            "prefilled_tokens": reply.prompt_tokens - reply.cached_tokens,
            "ttft_ms": reply.ttft_ms,
            "stored_bytes": server.wait_until_idle()["ram_cache"]["bytes"],
        }
