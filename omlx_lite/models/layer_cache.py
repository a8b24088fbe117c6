"""One request's cached state, for each group of layers with the same spec.

A cache is a row of a stack. Requests that run together share a stack for as long as the batch
stays the same, so that a step copies nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import mlx.core as mx

from omlx_lite.cache.block_hash import BLOCK_SIZE
from omlx_lite.cache.spec import ArraySpec, AttentionSpec, RecurrentSpec


class LayerCache(Protocol):
    offset: int

    def get_arrays(self) -> list[mx.array]:
        """Return the live arrays, which may be unevaluated."""

    def reserve_tokens(self, num_tokens: int) -> None: ...

    def rollback_to(self, offset: int) -> None: ...

    def export_arrays(self, start: int, end: int) -> list[mx.array]:
        """Return the arrays of the entry for these tokens, as in `CacheSpec.get_array_specs`."""

    def import_arrays(self, start: int, end: int, arrays: Sequence[mx.array]) -> None: ...

    def detach_arrays(self) -> None:
        """Stop sharing memory with other requests."""


def get_dtype(name: str) -> mx.Dtype:
    return getattr(mx, name)  # type: ignore[no-any-return]


def describe_array(array: mx.array) -> ArraySpec:
    return ArraySpec(tuple(array.shape), str(array.dtype).rpartition(".")[2], array.itemsize)


class Stack:
    """Arrays whose first axis has one row for each of `num_rows` caches."""

    def __init__(self, arrays: list[mx.array], num_rows: int = 1) -> None:
        self.arrays, self.num_rows = arrays, num_rows

    def get_row(self, row: int) -> list[mx.array]:
        return self.arrays if self.num_rows == 1 else [a[row : row + 1] for a in self.arrays]

    def holds_exactly(self, caches: Sequence[Any]) -> bool:
        rows = [cache.row for cache in caches if cache.stack is self]
        return len(caches) == self.num_rows and rows == list(range(self.num_rows))


class AttentionCache:
    """The keys and the values of each layer, as [rows, heads, capacity, head_dim].

    If they are quantized, each is followed by its scales and its biases.
    """

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec, parts = spec, spec.get_array_specs(0)
        self.num_parts = len(parts)
        self.stack = Stack(
            [
                mx.zeros((1, *p.shape[1:]), get_dtype(p.dtype))
                for p in [*parts] * 2 * spec.num_layers
            ]
        )
        self.row = self.offset = 0
        self.first_index = 0  # the entries before it are not attended to

    @staticmethod
    def stack_caches(caches: Sequence["AttentionCache"], num_tokens: int) -> Stack:
        """Return a stack of exactly `caches`, with capacity for `num_tokens`."""
        stack, capacity = caches[0].stack, -(-num_tokens // BLOCK_SIZE) * BLOCK_SIZE
        if not stack.holds_exactly(caches):
            rows = ([_resize_array(a, capacity) for a in c.stack.get_row(c.row)] for c in caches)
            stack = Stack(
                [mx.concatenate(list(arrays)) for arrays in zip(*rows, strict=True)], len(caches)
            )
            for row, cache in enumerate(caches):
                cache.stack, cache.row = stack, row
        elif stack.arrays[0].shape[2] < num_tokens:
            stack.arrays = [_resize_array(array, capacity) for array in stack.arrays]
        return stack

    def get_arrays(self) -> list[mx.array]:
        return self.stack.arrays

    def reserve_tokens(self, num_tokens: int) -> None:
        """Grow once for a whole prompt, and not at each chunk."""
        self.stack_caches([self], num_tokens)

    def rollback_to(self, offset: int) -> None:
        self.offset = offset

    def export_arrays(self, start: int, end: int) -> list[mx.array]:
        rows = [array[self.row : self.row + 1, :, start:end] for array in self.stack.arrays]
        return [mx.concatenate(rows[index :: self.num_parts]) for index in range(self.num_parts)]

    def import_arrays(self, start: int, end: int, arrays: Sequence[mx.array]) -> None:
        stack = self.stack_caches([self], end)
        for index, array in enumerate(arrays if start < end else ()):
            buffers = stack.arrays[index :: self.num_parts]
            for buffer, states in zip(buffers, mx.split(array, len(buffers)), strict=True):
                buffer[:, :, start:end] = states
        self.offset = end

    def detach_arrays(self) -> None:
        if self.stack.num_rows > 1:
            self.stack = Stack([mx.contiguous(a) for a in self.stack.get_row(self.row)])
            self.row = 0


class RecurrentStack(Stack):
    """Rolls rows back within the last step, by replaying that step's recurrence when next read."""

    def __init__(self, arrays: list[mx.array], num_rows: int = 1) -> None:
        super().__init__(arrays, num_rows)
        # Given the number of the last step's tokens that each row keeps, returns the arrays.
        self.replay_step: Callable[[list[int]], list[mx.array]] | None = None
        self.num_kept_tokens: list[int] = []
        self.needs_replay = False

    def apply_rollbacks(self) -> None:
        if self.needs_replay and self.replay_step:
            self.arrays, self.needs_replay = self.replay_step(self.num_kept_tokens), False

    def get_row(self, row: int) -> list[mx.array]:
        self.apply_rollbacks()
        return super().get_row(row)


class RecurrentCache:
    def __init__(self, spec: RecurrentSpec) -> None:
        self.stack = RecurrentStack([mx.zeros(a.shape, get_dtype(a.dtype)) for a in spec.arrays])
        self.row = self.offset = 0
        self.checkpoints: dict[int, list[mx.array]] = {}  # by offset

    @staticmethod
    def stack_caches(caches: Sequence["RecurrentCache"]) -> RecurrentStack:
        stack = caches[0].stack
        if not stack.holds_exactly(caches):
            rows = (cache.stack.get_row(cache.row) for cache in caches)
            arrays = [mx.concatenate(list(column)) for column in zip(*rows, strict=True)]
            stack = RecurrentStack(arrays, len(caches))
            for row, cache in enumerate(caches):
                cache.stack, cache.row = stack, row
        stack.apply_rollbacks()
        return stack

    def keep_checkpoints(self, offsets: Sequence[int]) -> None:
        """Drop the checkpoints that are not in `offsets`, and take one here if it is."""
        self.checkpoints = {o: arrays for o, arrays in self.checkpoints.items() if o in offsets}
        if self.offset in offsets and self.offset not in self.checkpoints:
            self.checkpoints[self.offset] = self._copy_row()

    def get_arrays(self) -> list[mx.array]:
        return [*self.stack.arrays, *(a for arrays in self.checkpoints.values() for a in arrays)]

    def reserve_tokens(self, num_tokens: int) -> None:
        """Its size is fixed."""

    def rollback_to(self, offset: int) -> None:
        if offset == self.offset:
            return
        if offset in self.checkpoints:
            self.stack, self.row = RecurrentStack(self.checkpoints[offset]), 0
        else:
            self.stack.num_kept_tokens[self.row] -= self.offset - offset
            self.stack.needs_replay = True
        self.offset = offset
        self.checkpoints = {o: arrays for o, arrays in self.checkpoints.items() if o <= offset}

    def export_arrays(self, start: int, end: int) -> list[mx.array]:
        if end - start == BLOCK_SIZE:
            return []
        return self._copy_row() if end == self.offset else self.checkpoints[end]

    def import_arrays(self, start: int, end: int, arrays: Sequence[mx.array]) -> None:
        if arrays:
            self.stack, self.row = RecurrentStack(list(arrays)), 0
        self.offset = end

    def detach_arrays(self) -> None:
        self.stack, self.row, self.checkpoints = RecurrentStack(self._copy_row()), 0, {}

    def _copy_row(self) -> list[mx.array]:
        # A slice pins its whole parent until it is made contiguous and evaluated.
        return [mx.contiguous(array) for array in self.stack.get_row(self.row)]


def _resize_array(array: mx.array, capacity: int) -> mx.array:
    if array.shape[2] >= capacity:
        return array[:, :, :capacity]
    rows, heads, old_capacity, head_dim = array.shape
    zeros = mx.zeros((rows, heads, capacity - old_capacity, head_dim), array.dtype)
    return mx.concatenate([array, zeros], axis=2)
