"""Reference output from mlx-lm with no prefix cache, which the server's output must equal."""

from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from benchmarks.conversation import Completion, load_tokenizer


@cache
def load_reference_model(model_directory: Path) -> Any:
    return load_model(model_directory)[0]


def generate_reference_text(model_directory: Path, token_ids: list[int], max_tokens: int) -> str:
    model = load_reference_model(model_directory)
    steps = generate_step(mx.array(token_ids), model, max_tokens=max_tokens)
    return load_tokenizer(model_directory).decode([token_id for token_id, _ in steps])


def compute_reference_logprobs(model_directory: Path, token_ids: list[int]) -> list[float]:
    """Return the log-probability of each token in `token_ids[1:]`."""
    logits = load_reference_model(model_directory)(mx.array([token_ids[:-1]]))[0]
    logprobs = logits - mx.logsumexp(logits, -1, keepdims=True)
    return logprobs[mx.arange(len(logits)), mx.array(token_ids[1:])].tolist()


def normalize_output(output: Completion | str) -> tuple[str, str, int]:
    """Return (reasoning, content, tool call count) for a completion or for raw model text."""
    if isinstance(output, Completion):
        return output.reasoning, output.content, len(output.tool_calls)
    reasoning, _, remainder = output.removeprefix("<think>").partition("</think>")
    content = remainder.partition("<tool_call>")[0].removesuffix("<|im_end|>")
    return reasoning.strip(), content.strip(), remainder.count("</tool_call>")
