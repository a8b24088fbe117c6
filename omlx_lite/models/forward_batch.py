"""The inputs of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, TypeVar

import mlx.core as mx

from omlx_lite.models.layer_cache import LayerCache
from omlx_lite.models.positions import Positions

C = TypeVar("C")


@dataclass(frozen=True)
class ForwardGroup:
    """Requests that compute the same number of tokens."""

    token_ids: mx.array  # [requests, tokens]
    caches: Sequence[Sequence[LayerCache]]  # for each request
    num_outputs: int  # hidden states are returned for this many last positions
    checkpoint_offsets: Sequence[int] = ()  # may lie inside the step only for a single request
    positions: Positions | None = None  # None: the offsets of the caches
    # For a single request: rows that replace the embeddings from each token index on.
    image_runs: Sequence[tuple[int, mx.array]] = ()

    @property
    def num_tokens(self) -> int:
        return int(self.token_ids.shape[1])

    def get_caches(self, kind: type[C]) -> list[C]:
        return [group for groups in self.caches for group in groups if type(group) is kind]

    def get_split_points(self) -> list[int]:
        """Return the token counts after which a checkpoint is taken."""
        start = self.caches[0][0].offset
        return [offset - start for offset in self.checkpoint_offsets if offset > start]


class ModelAdapter(Protocol):
    max_rollback_tokens: int

    def compute_hidden_states(self, groups: Sequence[ForwardGroup]) -> list[mx.array]:
        """Advance the caches. Return [requests, outputs, hidden] for each group with outputs."""

    def compute_logits(self, hidden_states: mx.array) -> mx.array: ...


class Packing:
    """Concatenates arrays of [requests, tokens, ...], so that they share each matrix product."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        self._shapes = shapes
        self._split_indices = list(accumulate(rows * columns for rows, columns in shapes))[:-1]

    def pack_arrays(self, arrays: Sequence[mx.array]) -> mx.array:
        if len(arrays) == 1:
            return arrays[0]
        return mx.concatenate([array.reshape(1, -1, *array.shape[2:]) for array in arrays], axis=1)

    def unpack_array(self, packed: mx.array) -> list[mx.array]:
        if len(self._shapes) == 1:
            return [packed]
        parts = zip(mx.split(packed, self._split_indices, axis=1), self._shapes, strict=True)
        return [part.reshape(*shape, *packed.shape[2:]) for part, shape in parts]
