"""Dividing one step's prefill tokens among requests."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_CHUNK_TOKENS = 2048
EXCLUSIVE_SECONDS, SHARED_SECONDS, PREFILL_AHEAD_SECONDS = 2.0, 0.25, 0.05


@dataclass
class TokenBudget:
    """Prefill tokens in one step. A step's duration is how long every other request waits."""

    exclusive: int = 512  # no request is decoding
    shared: int = 128  # a request is decoding
    prefill_ahead: int = 64

    def record_step(self, num_tokens: int, seconds: float) -> None:
        """On a CPU, larger chunks are no faster, so the sizes are fixed."""


@dataclass
class GpuTokenBudget(TokenBudget):
    """The largest chunks that fit a time budget, at the last measured prefill speed."""

    exclusive: int = 1024  # Metal fuses attention at head size 256 from this many queries

    def record_step(self, num_tokens: int, seconds: float) -> None:
        def fit_chunk(max_seconds: float, min_tokens: int) -> int:
            size = int(num_tokens * max_seconds / seconds)
            return min(max(size - size % 64, min_tokens), MAX_CHUNK_TOKENS)

        if num_tokens >= TokenBudget.shared:  # a smaller step shows only the fixed costs
            self.exclusive = fit_chunk(EXCLUSIVE_SECONDS, GpuTokenBudget.exclusive)
            self.shared = fit_chunk(SHARED_SECONDS, TokenBudget.shared)
            self.prefill_ahead = fit_chunk(PREFILL_AHEAD_SECONDS, TokenBudget.prefill_ahead)


def divide_token_budget(
    pending_counts: Sequence[int], budget: TokenBudget, has_decodes: bool, is_oldest_due: bool
) -> list[int]:
    """Return a chunk size for each request. `pending_counts` is in order of admission.

    The shortest prompts go first. The oldest request is due after a step without it, so it cannot
    starve.
    """
    max_tokens = budget.shared if has_decodes else budget.exclusive
    chunk_sizes = [0] * len(pending_counts)
    if pending_counts and is_oldest_due:
        chunk_sizes[0] = min(pending_counts[0], budget.shared)
    for index in sorted(range(len(pending_counts)), key=pending_counts.__getitem__):
        num_remaining = pending_counts[index] - chunk_sizes[index]
        if sum(chunk_sizes) + num_remaining > max_tokens:
            # A partial chunk would delay the first token of a prompt that this step completes.
            if not any(map(int.__eq__, chunk_sizes, pending_counts)):
                chunk_sizes[index] += max(max_tokens - sum(chunk_sizes), 0)
            break
        chunk_sizes[index] += num_remaining
    return chunk_sizes
