"""Prompt lookup: draft what followed the longest earlier match of the last tokens."""

from array import array
from collections.abc import Sequence
from itertools import takewhile

from omlx_lite.images import MIN_IMAGE_TOKEN_ID
from omlx_lite.speculation.acceptance import AcceptanceRate

MIN_NGRAM_SIZE, MAX_NGRAM_SIZE = 3, 32
# That a match continues, by the bit length of its size: 3, 4 to 7, 8 to 15, 16 to 31, and more.
PRIORS = {2: 0.25, 3: 0.5, 4: 0.75, 5: 0.9, 6: 0.97}


class PromptLookup:
    """Compares each token with its guess, so it learns its acceptance without drafting."""

    def __init__(self, prompt_token_ids: Sequence[int], predicted_token_ids: Sequence[int]) -> None:
        self._corpus = array("I", [*prompt_token_ids, *predicted_token_ids])
        self._prediction_range = range(len(prompt_token_ids), len(self._corpus))
        self._bytes = bytearray(self._corpus)  # a byte search is fast enough to need no index
        self._rates = {bits: AcceptanceRate(prior) for bits, prior in PRIORS.items()}
        self._next_index = self._match_size = 0

    @property
    def is_in_prediction(self) -> bool:
        return self._next_index in self._prediction_range

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if self._match_size:
                is_match = self._corpus[self._next_index] == token_id
                self._get_rate(self._match_size).record_draft(1, is_match)
                self._next_index += 1
                self._match_size = (self._match_size + 1) * is_match
            self._corpus.append(token_id)
        self._bytes += array("I", token_ids)
        if self._match_size < MAX_NGRAM_SIZE:
            self._find_longer_match()

    def propose_tokens(self, max_tokens: int) -> tuple[list[int], list[float]]:
        """Return a draft, and each token's probability given those before it."""
        if not self._match_size:
            return [], []
        token_ids = self._corpus[self._next_index : self._next_index + max_tokens].tolist()
        token_ids = list(takewhile(MIN_IMAGE_TOKEN_ID.__gt__, token_ids))
        values = {bits: rate.value for bits, rate in self._rates.items()}
        sizes = range(self._match_size, self._match_size + len(token_ids))
        return token_ids, [values[min(size, MAX_NGRAM_SIZE).bit_length()] for size in sizes]

    def _get_rate(self, match_size: int) -> AcceptanceRate:
        return self._rates[min(match_size, MAX_NGRAM_SIZE).bit_length()]

    def _find_longer_match(self) -> None:
        item_bytes = self._corpus.itemsize
        end = len(self._bytes) - item_bytes
        for size in range(max(MIN_NGRAM_SIZE, self._match_size + 1), MAX_NGRAM_SIZE + 1):
            ngram = self._bytes[-size * item_bytes :]
            while (start := self._bytes.rfind(ngram, 0, end)) > 0 and start % item_bytes:
                end = start + len(ngram) - 1  # it began inside a token
            if start < 0:
                return
            end = start + len(ngram)  # a longer match cannot end later
            self._next_index, self._match_size = end // item_bytes, size
