"""The grammar state of one request."""

from collections.abc import Sequence

from llguidance import LLMatcher


class StructuredOutput:
    """Used by the engine thread alone, once it has been passed to the engine."""

    def __init__(self, matcher: LLMatcher, start: int) -> None:
        """`matcher` constrains the tokens from offset `start`, which counts the prompt."""
        self._matcher, self._num_consumed = matcher, start

    def compute_forced_tokens(self, token_ids: list[int]) -> list[int]:
        """Return the usual tokenization of the text that must follow `token_ids`."""
        # Under `no_forcing`, the tokens are known only after the bytes. Both calls mutate.
        matcher = self._advance_matcher(token_ids).deep_copy()
        return matcher.compute_ff_tokens() if matcher.compute_ff_bytes() else []

    def compute_bitmasks(self, token_ids: list[int], draft_token_ids: Sequence[int]) -> bytes:
        """Return the allowed tokens after `token_ids`, and after each draft token, concatenated."""
        matcher = self._advance_matcher(token_ids)
        bitmasks = [matcher.compute_bitmask()]
        if draft_token_ids:
            lookahead = matcher.deep_copy()
            for token_id in draft_token_ids:
                # After an invalid draft token nothing is accepted, so any mask will do.
                is_valid = lookahead.consume_token(token_id)
                bitmasks.append(lookahead.compute_bitmask() if is_valid else bitmasks[0])
        if matcher.is_error():
            # llguidance's own message quotes the output, which must stay out of the log.
            raise ValueError("the grammar allows no further token")
        return b"".join(bitmasks)

    def _advance_matcher(self, token_ids: list[int]) -> LLMatcher:
        self._matcher.consume_tokens(token_ids[self._num_consumed :])
        self._num_consumed = len(token_ids)
        return self._matcher
