"""A first measurement of the model, from which the workloads are sized."""

import random
import uuid
from dataclasses import dataclass

from omlx_lite.cli.bench.server import SPECULATION_ENTRIES, BenchServer
from omlx_lite.cli.bench.text import generate_text
from omlx_lite.errors import SetupError
from omlx_lite.types import Json

MIN_MODEL_LEN = 1024
# Its arguments are enumerated, so that a forced call is short on any model.
TOOL: Json = {
    "type": "function",
    "function": {
        "name": "read_file",
        "description": "Read a file.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "enum": ["notes.txt", "index.txt"]}},
            "required": ["path"],
            "additionalProperties": False,
        },
    },
}
ESSAY_REQUEST = "Write a long essay on what this passage means for a beginner: "


@dataclass(frozen=True)
class ModelProfile:
    max_model_len: int
    prefill_rate: float  # tokens per second, without speculation
    decode_rate: float
    tokens_per_word: float
    has_reasoning: bool
    num_tool_tokens: int | None  # what a tool adds to the prompt. None: the template has no tools.

    def estimate_seconds(self, num_prefilled_tokens: float, num_decoded_tokens: float) -> float:
        return num_prefilled_tokens / self.prefill_rate + num_decoded_tokens / self.decode_rate


def measure_profile(server: BenchServer, max_model_len: int) -> ModelProfile:
    if max_model_len < MIN_MODEL_LEN:
        raise SetupError(
            f"The context is {max_model_len} tokens, and the benchmark needs {MIN_MODEL_LEN}."
        )
    model, text = SPECULATION_ENTRIES[False], generate_text(random.Random(0), 100)
    messages = [{"role": "user", "content": ESSAY_REQUEST + text}]
    # The first request compiles kernels.
    for max_tokens in (2, 16):
        options = {"max_tokens": max_tokens, "temperature": 0, "cache_salt": uuid.uuid4().hex}
        reply = server.send_chat_request(model, messages, **options)
    if reply.timings["predicted_n"] < 2:
        raise SetupError(
            "The model ended its reply after one token. Use an instruction-tuned model."
        )

    def count_tokens(**body: object) -> int:
        return int(server.send_request("POST", "/tokenize", {"model": model} | body)["count"])

    try:
        num_tool_tokens = count_tokens(messages=messages, tools=[TOOL]) - reply.prompt_tokens
    except SetupError:
        num_tool_tokens = None
    return ModelProfile(
        max_model_len,
        prefill_rate=1000 * reply.timings["prompt_n"] / reply.timings["prompt_ms"],
        decode_rate=reply.timings["predicted_per_second"],
        tokens_per_word=count_tokens(prompt=generate_text(random.Random(0), 400)) / 400,
        has_reasoning=bool(reply.message.get("reasoning_content")),
        num_tool_tokens=num_tool_tokens,
    )
