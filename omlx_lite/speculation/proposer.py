"""One request's sources of draft tokens."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from omlx_lite.speculation.acceptance import AcceptanceRate
from omlx_lite.speculation.prompt_lookup import PromptLookup
from omlx_lite.types import DraftSource

MAX_HEAD_TOKENS = 7  # Metal's fused attention for decoding takes at most 8 queries
HEAD_PRIOR, GRAMMAR_PRIOR = 0.7, 0.9  # a forced text still has several tokenizations


class Proposal(NamedTuple):
    source: DraftSource
    token_ids: Sequence[int]  # empty for the head, whose tokens are computed in the step
    expected_counts: Sequence[float]  # of accepted tokens, for each draft length from 0

    @property
    def num_tokens(self) -> int:
        return len(self.expected_counts) - 1

    def get_expected_count(self, width: int) -> float:
        return self.expected_counts[min(width, self.num_tokens)]


class Proposer:
    def __init__(
        self, prompt_token_ids: Sequence[int], predicted_token_ids: Sequence[int], has_head: bool
    ) -> None:
        self._lookup = PromptLookup(prompt_token_ids, predicted_token_ids)
        self._num_tokens, self._has_head = len(prompt_token_ids), has_head
        self._rates = {"head": AcceptanceRate(HEAD_PRIOR), "grammar": AcceptanceRate(GRAMMAR_PRIOR)}

    def list_proposals(
        self, token_ids: list[int], forced_token_ids: Sequence[int], max_tokens: int
    ) -> list[Proposal]:
        """`token_ids` may only have grown since the last call."""
        if len(token_ids) > self._num_tokens:
            self._lookup.append_tokens(token_ids[self._num_tokens :])
            self._num_tokens = len(token_ids)
        lookup_source: DraftSource = "prediction" if self._lookup.is_in_prediction else "lookup"
        forced_token_ids = forced_token_ids[:max_tokens]
        num_head_tokens = min(max_tokens, MAX_HEAD_TOKENS) * self._has_head
        drafts: list[tuple[DraftSource, Sequence[int], list[float]]] = [
            (lookup_source, *self._lookup.propose_tokens(max_tokens)),
            ("grammar", forced_token_ids, [self._rates["grammar"].value] * len(forced_token_ids)),
            ("head", (), [self._rates["head"].value] * num_head_tokens),
        ]
        return [
            Proposal(source, draft, list(accumulate(accumulate(rates, mul), initial=0.0)))
            for source, draft, rates in drafts
            if rates
        ]

    def record_step(self, source: DraftSource | None, num_drafted: int, num_accepted: int) -> None:
        for name, rate in self._rates.items():
            rate.record_draft(*((num_drafted, num_accepted) if name == source else (0, 0)))
