"""One request's state in an MTP head.

Entry t comes from token t and the target's hidden state at t - 1, so it depends on nothing that
its block's hash does not cover. Entries are computed late, when a draft or an export needs them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from omlx_lite.cache.block_hash import BLOCK_SIZE
from omlx_lite.cache.spec import DraftSpec
from omlx_lite.models.layer_cache import AttentionCache, get_dtype

ROLLBACK_WINDOW_TOKENS = 128  # covers the checkpoints of a request with stop strings


class _Segment(NamedTuple):
    position: int  # of the first token
    hidden_states: mx.array
    row: int = 0


class DraftCache:
    def __init__(self, spec: DraftSpec) -> None:
        self.attention, self.offset, self._spec = AttentionCache(spec.attention), 0, spec
        self._segments: list[_Segment] = []
        self.restart_at(0)

    def append_hidden_states(self, hidden_states: mx.array, row: int) -> None:
        """`hidden_states` is [requests, tokens, hidden]. Slicing it waits until it is needed."""
        min_position = min(self.attention.offset, self.offset - ROLLBACK_WINDOW_TOKENS) - 1
        while len(self._segments) > 1 and self._segments[1].position <= min_position:
            del self._segments[0]
        self._segments.append(_Segment(self.offset, hidden_states, row))
        self.offset += hidden_states.shape[1]

    def get_hidden_states(self, start: int, end: int) -> mx.array:
        """Return the hidden states that the entries from `start` to `end` are computed from."""
        parts = []
        for position, states, row in reversed(self._segments):
            if start < end and position + 1 < end:  # a later segment replaces rolled-back rows
                first = max(start - 1 - position, 0)
                parts.append(states[row : row + 1, first : end - 1 - position])
                end = position + 1
        return parts[0] if len(parts) == 1 else mx.concatenate(parts[::-1], axis=1)

    def get_arrays(self) -> list[mx.array]:
        return [*self.attention.get_arrays(), self._segments[-1].hidden_states]

    def reserve_tokens(self, num_tokens: int) -> None:
        self.attention.reserve_tokens(num_tokens)

    def rollback_to(self, offset: int) -> None:
        self.offset, self.attention.offset = offset, min(self.attention.offset, offset)
        self._segments = [segment for segment in self._segments if segment.position < offset]
        if not self._segments:
            self.restart_at(offset)

    def export_arrays(self, start: int, end: int) -> list[mx.array]:
        """Return nothing if any of the entries is missing."""
        is_block = end - start == BLOCK_SIZE
        if self.attention.first_index > max(start, 1) or self.attention.offset < end:
            return []
        if is_block:
            return self.attention.export_arrays(start, end)
        if self._segments[0].position >= end:
            return []
        last_hidden_state = mx.contiguous(self.get_hidden_states(end, end + 1))
        return [*self.attention.export_arrays(start, end), last_hidden_state]

    def import_arrays(self, start: int, end: int, arrays: Sequence[mx.array]) -> None:
        self.offset = end
        if not arrays:  # stored without this head
            self.restart_at(end)
            return
        self.attention.import_arrays(start, end, arrays[: self.attention.num_parts])
        self.attention.first_index = min(self.attention.first_index, max(start, 1))
        if len(arrays) > self.attention.num_parts:
            self._segments = [_Segment(end - 1, arrays[-1])]

    def detach_arrays(self) -> None:
        start = self.attention.offset
        hidden_states = mx.contiguous(self.get_hidden_states(start, self.offset + 1))
        self._segments = [_Segment(start - 1, hidden_states)]

    def restart_at(self, offset: int) -> None:
        """The hidden state before `offset` is unknown, so attention starts after that entry."""
        zeros = mx.zeros((1, 1, self._spec.hidden_size), get_dtype(self._spec.attention.dtype))
        self._segments = [_Segment(offset - 1, zeros)]
        self.attention.offset, self.attention.first_index = offset, offset + 1
