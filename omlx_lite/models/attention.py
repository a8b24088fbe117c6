"""Attention over the caches of one forward group.

Short requests of similar length share one padded call. Otherwise each attends to its own keys and
values, so nothing long is padded, or copied when a request joins or leaves.
"""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from omlx_lite.cache.block_hash import BLOCK_SIZE
from omlx_lite.cache.spec import QuantizedAttentionSpec
from omlx_lite.models.forward_batch import ForwardGroup
from omlx_lite.models.layer_cache import AttentionCache
from omlx_lite.models.positions import create_text_positions

_compute_sdpa = mx.fast.scaled_dot_product_attention
MAX_PADDED_TOKENS = 8 * BLOCK_SIZE
MAX_QUANTIZED_QUERIES = 8  # with more, dequantizing pays, and allows the fused kernel
MAX_UNFUSED_SCORES = 2**24  # MLX may prefer to materialise the scores, whatever their size


@functools.cache
def has_fused_kernel(head_dim: int, dtype: mx.Dtype) -> bool:
    """Whether this device can prefill without materialising the attention scores."""
    states = mx.zeros((1, 1, 64, head_dim), dtype)
    try:
        mx.eval(_compute_sdpa(states, states, states, scale=1, mask="causal", force_fused=True))
    except (ValueError, RuntimeError):
        return False
    return True


class AttentionBatch:
    """Requests that share a stack. Creating it advances their offsets by `num_tokens`."""

    def __init__(self, caches: Sequence[AttentionCache], num_tokens: int) -> None:
        offsets = [cache.offset for cache in caches]
        self._start, self.end = max(offsets), max(offsets) + num_tokens
        self._first_index = min(caches[0].first_index, self.end - 1)
        self._buffers = AttentionCache.stack_caches(caches, self.end).arrays
        spec, self._quantization = caches[0].spec, dict[str, Any]()
        if isinstance(spec, QuantizedAttentionSpec):
            self._quantization = {"group_size": spec.group_size, "bits": spec.bits}
        self.positions: Any = offsets[0] if len(caches) == 1 else mx.array(offsets)
        self.mask: Any = "causal" if num_tokens > 1 else None
        self._indices = None
        if min(offsets) < self._start:
            self._indices = self.get_query_positions()
            self.mask = mx.arange(self.end) <= self._indices
        for cache in caches:
            cache.offset += num_tokens

    def get_query_positions(self) -> mx.array:
        """Return the position of each new token, as [requests, 1, tokens, 1]."""
        return (
            mx.array(self.positions).reshape(-1, 1, 1, 1)
            + mx.arange(self.end - self._start)[:, None]
        )

    def append_states(self, layer_index: int, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Write the new keys and values of one attention layer. Return all, as they are stored.

        New tokens too are read back quantized, so the result does not depend on the chunks.
        """
        buffers, parts = self._buffers, [keys, values]
        if self._quantization:
            parts = [part for states in parts for part in mx.quantize(states, **self._quantization)]
        first_index = len(parts) * layer_index
        for index, states in enumerate(parts, first_index):
            if self._indices is None:
                buffers[index][:, :, self._start : self.end] = states
            else:
                buffers[index] = mx.put_along_axis(buffers[index], self._indices, states, axis=2)
        layer_buffers = buffers[first_index : first_index + len(parts)]
        return [buffer[:, :, self._first_index : self.end] for buffer in layer_buffers]

    def dequantize_states(self, states: list[mx.array]) -> list[mx.array]:
        if not self._quantization:
            return states
        return [
            mx.dequantize(w, s, b, **self._quantization) for w, s, b in (states[:3], states[3:])
        ]

    def compute_output(self, queries: mx.array, states: list[mx.array], scale: float) -> mx.array:
        _, num_heads, num_queries, head_dim = queries.shape
        if self._quantization and num_queries <= MAX_QUANTIZED_QUERIES:
            return self._attend_quantized(queries * scale, states)
        keys, values = self.dequantize_states(states)
        is_large = num_queries > 8 and num_heads * num_queries * self.end > MAX_UNFUSED_SCORES
        is_fused = is_large and self._indices is None and has_fused_kernel(head_dim, keys.dtype)
        return _compute_sdpa(
            queries, keys, values, scale=scale, mask=self.mask, force_fused=is_fused
        )

    def _attend_quantized(self, queries: mx.array, states: list[mx.array]) -> mx.array:
        """The query heads of a key head are rows of one product, so its keys are read once."""
        num_rows, num_heads, num_queries, head_dim = queries.shape
        keys, key_scales, key_biases, values, value_scales, value_biases = states
        grouped = queries.reshape(num_rows, keys.shape[1], -1, head_dim)
        scores = mx.quantized_matmul(grouped, keys, key_scales, key_biases, **self._quantization)
        if self.mask is not None:
            mask = self.mask
            if isinstance(mask, str):
                indices = mx.arange(keys.shape[2])
                mask = indices <= indices[-num_queries:, None]
            by_head = scores.reshape(num_rows, num_heads, num_queries, -1)
            scores = mx.where(mask, by_head, -mx.inf).reshape(scores.shape)
        weights = mx.softmax(scores, axis=-1, precise=True)
        output = mx.quantized_matmul(
            weights, values, value_scales, value_biases, transpose=False, **self._quantization
        )
        return output.reshape(queries.shape)


def can_share_stack(caches: Sequence[AttentionCache]) -> bool:
    """Stacking copies every row, and the memory budget allows one block of padding."""
    offsets = [cache.offset for cache in caches]
    is_cheap = max(offsets) <= MAX_PADDED_TOKENS or caches[0].stack.holds_exactly(caches)
    return is_cheap and max(offsets) - min(offsets) <= BLOCK_SIZE and not caches[0].first_index


class AttentionGroup:
    def __init__(self, group: ForwardGroup) -> None:
        caches, num_tokens = group.get_caches(AttentionCache), group.num_tokens
        self._positions = group.positions or create_text_positions([c.offset for c in caches])
        # A padded mask has one row for each token, so it cannot serve fewer queries.
        is_padded = group.num_outputs == num_tokens and can_share_stack(caches)
        self._batches = [
            AttentionBatch(rows, num_tokens)
            for rows in ([caches] if is_padded else [[c] for c in caches])
        ]

    def compute_attention(
        self,
        attention: Any,
        layer_index: int,
        queries: mx.array | None,
        keys: mx.array,
        values: mx.array,
    ) -> mx.array | None:
        """Arrays are [requests, tokens, heads, head_dim]. `queries` may be the last tokens."""
        keys = self._positions.rotate_states(attention.rope, keys.transpose(0, 2, 1, 3))
        rows = zip(
            self._batches, *map(self._split_rows, (keys, values.transpose(0, 2, 1, 3))), strict=True
        )
        states = [batch.append_states(layer_index, k, v) for batch, k, v in rows]
        if queries is None:
            return None
        num_skipped = keys.shape[2] - queries.shape[1]
        queries = self._positions.rotate_states(
            attention.rope, queries.transpose(0, 2, 1, 3), num_skipped
        )
        outputs = [
            batch.compute_output(rows, batch_states, attention.scale)
            for batch, rows, batch_states in zip(
                self._batches, self._split_rows(queries), states, strict=True
            )
        ]
        output = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)
        return output.transpose(0, 2, 1, 3)

    def _split_rows(self, array: mx.array) -> list[mx.array]:
        return [array] if len(self._batches) == 1 else list(mx.split(array, len(self._batches)))
