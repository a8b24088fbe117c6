"""A multi-turn chat client for any OpenAI-compatible server, with several history modes."""

import json
import random
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from transformers import AutoTokenizer

from omlx_lite.cli.bench.text import generate_text

Json = dict[str, Any]

TOOL_PARAMETERS = {"path": {"type": "string"}, "limit": {"type": "integer"}}
TOOL = {
    "name": "read_file",
    "description": "Read the first lines of a file.",
    "parameters": {"type": "object", "properties": TOOL_PARAMETERS, "required": ["path"]},
}
TOOLS = [{"type": "function", "function": TOOL}]
HISTORY_MODES = {
    "echo": "resends reasoning as reasoning_content",
    "inline": "resends reasoning inside content, between think tags",
    "drop": "omits reasoning",
    "rewrite": "omits reasoning, replaces tool call ids and sorts argument keys",
}
# (tool calls per turn, history mode). Without tool calls, "rewrite" is identical to "drop".
SCENARIOS = [
    (num_tool_calls, history_mode)
    for num_tool_calls in (0, 2)
    for history_mode in HISTORY_MODES
    if num_tool_calls or history_mode != "rewrite"
]
# The first template retains reasoning in the history; the second strips it.
TEMPLATES = {"Qwen3.8": "qwen3_8", "Qwen3.5": "qwen3_5_think"}
IDLE_TIMEOUT_SECONDS = 600


@dataclass
class Completion:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cache_report: Json = field(default_factory=dict)
    timings: Json = field(default_factory=dict)
    chunk_times: list[float] = field(default_factory=list)  # seconds since the request was sent
    num_new_tokens: int = 0  # prompt tokens after the last assistant turn, which cannot be cached

    @property
    def ttft(self) -> float:
        return self.chunk_times[0]

    @property
    def num_recomputed_tokens(self) -> int:
        """The number of prefilled tokens that an ideal cache would have served."""
        return self.prompt_tokens - self.cached_tokens - self.num_new_tokens

    @property
    def output(self) -> tuple[str, str, list[Json]]:
        return self.reasoning, self.content, [call["function"] for call in self.tool_calls]


def generate_text_by_tokens(model_directory: Path, rng: random.Random, num_tokens: int) -> str:
    tokenizer = load_tokenizer(model_directory)
    token_ids = tokenizer.backend_tokenizer.encode(generate_text(rng, num_tokens)).ids
    return tokenizer.decode(token_ids[:num_tokens])


def generate_long_chat(model_directory: Path, rng: random.Random, num_tokens: int) -> list[Json]:
    """Return turns of about 1,000 tokens each, followed by a user message."""
    messages: list[Json] = []
    for _ in range(num_tokens // 1000):
        question, reasoning, content = (
            generate_text_by_tokens(model_directory, rng, length) for length in (390, 400, 200)
        )
        completion = Completion(reasoning.strip(), content)
        messages += [{"role": "user", "content": question}, to_history_message(completion, "echo")]
    return [*messages, {"role": "user", "content": generate_text(rng, 20)}]


def format_scenario(num_tool_calls: int, history_mode: str) -> str:
    return f"{'tool loop' if num_tool_calls else 'chat'}, {history_mode}"


def send_chat_request(client: httpx.Client, messages: list[Json], **options: Any) -> Completion:
    """Send one streaming request. `chunk_times` excludes the time to serialize the body."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 2000, "stream": True}
    content = json.dumps(body | {"stream_options": {"include_usage": True}} | options)
    request = client.build_request(
        "POST",
        "/v1/chat/completions",
        content=content,
        headers={"content-type": "application/json"},
    )
    completion, start_time = Completion(), time.perf_counter()
    response = client.send(request, stream=True)
    try:
        if response.is_error:
            raise RuntimeError(f"HTTP {response.status_code}: {response.read().decode()}")
        for line in response.iter_lines():
            if line.startswith("data: {") and _merge_chunk(completion, json.loads(line[6:])):
                completion.chunk_times.append(time.perf_counter() - start_time)
    finally:
        response.close()
    return completion


def _merge_chunk(completion: Completion, chunk: Json) -> bool:
    """Merge `chunk` into `completion`, and return whether it contained model output."""
    if "error" in chunk:
        raise RuntimeError(chunk["error"])
    if usage := chunk.get("usage"):
        prompt_details = usage.get("prompt_tokens_details") or {}
        completion.prompt_tokens = usage["prompt_tokens"]
        completion.output_tokens = usage["completion_tokens"]
        completion.cached_tokens = prompt_details.get("cached_tokens") or 0
    completion.cache_report = chunk.get("cache_report", completion.cache_report)
    completion.timings = chunk.get("timings", completion.timings)
    choice = (chunk["choices"] or [{}])[0]
    completion.finish_reason = choice.get("finish_reason") or completion.finish_reason
    delta = choice.get("delta", {})
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    completion.reasoning += reasoning
    completion.content += delta.get("content") or ""
    tool_calls = completion.tool_calls
    for call_delta in delta.get("tool_calls") or []:
        index, function_delta = call_delta["index"], call_delta["function"]
        if index == len(tool_calls):
            function = {"name": function_delta["name"], "arguments": ""}
            tool_calls.append({"id": call_delta["id"], "type": "function", "function": function})
        tool_calls[index]["function"]["arguments"] += function_delta.get("arguments") or ""
    return bool(reasoning or delta.get("content") or delta.get("tool_calls"))


def to_history_message(completion: Completion, history_mode: str) -> Json:
    """Return the assistant message that a client in `history_mode` appends to its history."""
    content = completion.content.strip()
    message: Json = {"role": "assistant", "content": content}
    if history_mode == "echo":
        message["reasoning_content"] = completion.reasoning
    if history_mode == "inline":
        message["content"] = f"<think>\n{completion.reasoning.strip()}\n</think>\n\n{content}"
    if history_mode == "plain":
        message["content"] = f"{completion.reasoning}\n{completion.content}"
    if completion.tool_calls:
        message["tool_calls"] = [
            _rewrite_tool_call(call) if history_mode == "rewrite" else call
            for call in completion.tool_calls
        ]
    return message


def _rewrite_tool_call(call: Json) -> Json:
    arguments = json.loads(call["function"]["arguments"])
    compact_json = json.dumps(arguments, sort_keys=True, separators=(",", ":"))
    function = call["function"] | {"arguments": compact_json}
    return call | {"id": uuid.uuid4().hex[:9], "function": function}


@cache
def load_tokenizer(model_directory: Path) -> Any:
    return AutoTokenizer.from_pretrained(model_directory)


def count_new_tokens(model_directory: Path, new_messages: list[Json]) -> int:
    """Count the tokens that `new_messages` and the generation prompt append to a prompt."""
    tokenizer = load_tokenizer(model_directory)
    history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "MARK"}]
    text = tokenizer.apply_chat_template(
        [*history, *new_messages], add_generation_prompt=True, tokenize=False
    )
    return len(tokenizer.encode(text.split("MARK<|im_end|>")[1]))


def run_conversation(
    client: httpx.Client,
    model_directory: Path,
    num_tool_calls: int,
    history_mode: str,
    *,
    seed: object,
    pause: Callable[[], object],
    turns: int = 3,
    system_words: int = 600,
    **options: Any,
) -> Iterator[Completion]:
    """Yield each request's completion. `pause` runs between user turns, not within a tool loop."""
    rng = random.Random(f"{seed} {num_tool_calls}")
    messages: list[Json] = [{"role": "system", "content": generate_text(rng, system_words)}]
    instruction = ""
    if num_tool_calls:
        options["tools"] = TOOLS
        # A real model follows the sentence; the stand-in counts the USETOOL markers.
        instruction = f" First read {num_tool_calls} files, one at a time."
        instruction += " USETOOL" * num_tool_calls
    for turn_index in range(turns):
        if turn_index:
            pause()
        new_messages = [{"role": "user", "content": generate_text(rng, 20) + instruction}]
        for _ in range(num_tool_calls + 1):
            messages += new_messages
            completion = send_chat_request(client, messages, **options)
            completion.num_new_tokens = count_new_tokens(model_directory, new_messages)
            yield completion
            messages.append(to_history_message(completion, history_mode))
            new_messages = [
                {"role": "tool", "tool_call_id": call["id"], "content": generate_text(rng, 40)}
                for call in messages[-1].get("tool_calls", [])
            ]
            if not new_messages:
                break
        messages += new_messages


def wait_until_idle(client: httpx.Client) -> Json:
    """Wait until an omlx-lite server has finished prefill-ahead, and return `/api/stats`."""
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        stats = client.get("/api/stats").json()
        if stats["idle"]:
            return stats
        time.sleep(0.01)
    raise TimeoutError(f"{client.base_url} was not idle within {IDLE_TIMEOUT_SECONDS} s.")
