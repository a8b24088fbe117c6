"""One request's penalties, logit bias and grammar mask."""

from typing import Any

import mlx.core as mx
import numpy as np

from omlx_lite.types import SamplingParams


class LogitsProcessor:
    """Counts each output token once, so a step's cost does not grow with the output."""

    def __init__(
        self, params: SamplingParams, token_ids: list[int], num_prompt_tokens: int, vocab_size: int
    ) -> None:
        """`token_ids` may be appended to later."""
        self._params, self._token_ids, self._vocab_size = params, token_ids, vocab_size
        self._has_penalty = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        self.is_active = self._has_penalty or bool(params.logit_bias)
        self._num_counted = num_prompt_tokens
        self._output_counts = mx.zeros(vocab_size)
        if params.repetition_penalty != 1:
            self._prompt_counts = self._count_tokens(
                mx.zeros(vocab_size), token_ids[:num_prompt_tokens]
            )
        if bias := params.logit_bias:
            self._bias = (
                mx.zeros(vocab_size)
                .at[mx.array(list(bias))]
                .add(mx.array([*map(float, bias.values())]))
            )

    def process_logits(self, logits: mx.array, draft_token_ids: mx.array | None) -> mx.array:
        """`logits` has the last positions up to the end of the draft, and the lowest token ids."""
        params, (num_positions, width) = self._params, logits.shape
        if self._has_penalty:
            counts = self._get_output_counts(draft_token_ids)[-num_positions:, :width]
            if params.repetition_penalty != 1:
                penalty = params.repetition_penalty
                penalized = mx.where(logits > 0, logits / penalty, logits * penalty)
                logits = mx.where(counts + self._prompt_counts[:width] > 0, penalized, logits)
            logits = _subtract_penalties(
                logits, counts, params.presence_penalty, params.frequency_penalty
            )
        return logits + self._bias[:width] if params.logit_bias else logits

    def _get_output_counts(self, draft_token_ids: mx.array | None) -> mx.array:
        """Return the counts after the output, and after each draft token."""
        if new_token_ids := self._token_ids[self._num_counted :]:
            self._output_counts = self._count_tokens(self._output_counts, new_token_ids)
            self._num_counted = len(self._token_ids)
        counts = self._output_counts[None]
        if draft_token_ids is None:
            return counts
        is_draft_token = mx.arange(self._vocab_size, dtype=mx.uint32) == draft_token_ids[:, None]
        return mx.cumsum(mx.concatenate([counts, is_draft_token]), axis=0)

    @staticmethod
    def _count_tokens(counts: mx.array, token_ids: list[int]) -> mx.array:
        return counts.at[mx.array(token_ids, mx.uint32)].add(1)


def _subtract_penalties(
    logits: mx.array, counts: mx.array, presence: float, frequency: float
) -> mx.array:
    if presence:
        logits = logits - presence * mx.minimum(counts, 1)
    return logits - frequency * counts if frequency else logits


def apply_bitmask(logits: mx.array, bitmask: bytes) -> mx.array:
    """`bitmask` has one row for each position, with the lowest bit first."""
    rows = np.frombuffer(bitmask, np.uint8).reshape(logits.shape[0], -1)
    is_allowed: Any = np.unpackbits(rows, axis=1, count=logits.shape[1], bitorder="little").view(
        np.bool_
    )
    return mx.where(mx.array(is_allowed), logits, -mx.inf)
