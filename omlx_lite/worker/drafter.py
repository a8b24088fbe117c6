"""Drafting with an MTP head. Nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from omlx_lite.models.draft_cache import DraftCache
from omlx_lite.models.forward_batch import ForwardGroup
from omlx_lite.models.mtp import MtpHead
from omlx_lite.models.qwen import QwenAdapter
from omlx_lite.models.sharding import broadcast_array
from omlx_lite.worker.request_state import RequestState
from omlx_lite.worker.sampler import SamplingRow, sample_tokens

# The output matrix costs more than the head, and English and code seldom use a higher token id.
DRAFT_VOCAB_SIZE = 98_304
RECENT_TOKENS, MAX_RECENT_HIGH_IDS = 32, 3  # with more, drafts use the whole vocabulary
MAX_PENDING_TOKENS = 128


@dataclass(frozen=True, eq=False)
class Drafter:
    target: QwenAdapter
    head: MtpHead

    def update_cache(self, state: RequestState, min_pending_tokens: int = 1) -> None:
        """Compute the head's keys and values for the tokens that the target has computed."""
        cache = _get_cache(state)
        start, end = cache.attention.offset, min(cache.offset, len(state.token_ids))
        if end - start >= min_pending_tokens:
            group = _create_group(state, end, num_outputs=0)
            self.target.compute_head_states(
                self.head, [group], [cache.get_hidden_states(start, end)]
            )

    def draft_tokens(self, states: Sequence[RequestState], depth: int) -> mx.array:
        """Return [requests, depth] token ids, sampled with the noise that the target will use."""
        caches = [_get_cache(state) for state in states]
        groups = [_create_group(state, state.cache.offset + 1, num_outputs=1) for state in states]
        inputs = [
            cache.get_hidden_states(cache.attention.offset, cache.offset + 1) for cache in caches
        ]
        hidden = mx.concatenate(self.target.compute_head_states(self.head, groups, inputs))
        has_high_ids = any(
            sum(t >= DRAFT_VOCAB_SIZE for t in state.token_ids[-RECENT_TOKENS:])
            > MAX_RECENT_HIGH_IDS
            for state in states
        )
        vocab_size = None if has_high_ids else DRAFT_VOCAB_SIZE
        drafts = token_ids = self._sample_drafts(states, hidden, None, vocab_size)
        for _ in range(depth - 1):
            group = ForwardGroup(token_ids, [[cache.attention] for cache in caches], num_outputs=1)
            (hidden,) = self.target.compute_head_states(self.head, [group], [hidden])
            token_ids = self._sample_drafts(states, hidden, drafts, vocab_size)
            drafts = mx.concatenate([drafts, token_ids], axis=1)
        for cache in caches:  # the chained entries came from the head's own hidden states
            cache.attention.offset = cache.offset
        return drafts

    def _sample_drafts(
        self,
        states: Sequence[RequestState],
        hidden: mx.array,
        drafts: mx.array | None,
        vocab_size: int | None,
    ) -> mx.array:
        logits = self.target.compute_logits(hidden[:, 0], vocab_size)
        if any(state.logits_processor.is_active for state in states):
            processed = [
                state.logits_processor.process_logits(
                    logits[row : row + 1], None if drafts is None else drafts[row]
                )
                for row, state in enumerate(states)
            ]
            logits = mx.concatenate(processed)
        depth = 0 if drafts is None else drafts.shape[1]
        rows = [SamplingRow(s.request.sampling_params, s.num_output_tokens + depth) for s in states]
        return broadcast_array(sample_tokens(logits, rows))[:, None]


def _get_cache(state: RequestState) -> DraftCache:
    assert state.cache.draft
    return state.cache.draft


def _create_group(state: RequestState, end: int, num_outputs: int) -> ForwardGroup:
    attention = _get_cache(state).attention
    token_ids = mx.array([state.token_ids[attention.offset : end]], mx.uint32)
    return ForwardGroup(token_ids, [[attention]], num_outputs)
