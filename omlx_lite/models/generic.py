"""Any other mlx-lm model whose layers cache full attention or recurrent state."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

from omlx_lite.models.attention import AttentionBatch, can_share_stack
from omlx_lite.models.forward_batch import ForwardGroup
from omlx_lite.models.layer_cache import AttentionCache, LayerCache, RecurrentCache

# The model computes logits at every position of a call, so the call with the outputs is short.
MAX_UNUSED_LOGITS = 64


class _AttentionLayerCache:
    """One layer of an AttentionBatch, with the interface of mlx-lm's KVCache."""

    def __init__(self, batch: AttentionBatch, layer_index: int) -> None:
        self.offset, self._batch, self._layer_index = batch.positions, batch, layer_index

    def make_mask(
        self, num_tokens: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        if not (return_array or window_size):
            return self._batch.mask
        distances = self._batch.get_query_positions() - mx.arange(self._batch.end)
        return (distances >= 0) & (distances < (window_size or self._batch.end))

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        states = self._batch.append_states(self._layer_index, keys, values)
        return self._batch.dequantize_states(states)


class GenericAdapter:
    """Its hidden states are the logits, because these models return nothing else."""

    def __init__(self, model: Any) -> None:
        self._model = model
        layers = make_prompt_cache(model)
        self._slot_counts = [
            len(layer.cache) if type(layer) is ArraysCache else 0 for layer in layers
        ]
        self.max_rollback_tokens = 0 if any(self._slot_counts) else 2**31

    def parameters(self) -> Any:
        return self._model.parameters()

    def compute_hidden_states(self, groups: Sequence[ForwardGroup]) -> list[mx.array]:
        outputs = [self._compute_group(group) for group in groups]
        return [output for output, group in zip(outputs, groups, strict=True) if group.num_outputs]

    def compute_logits(self, hidden_states: mx.array) -> mx.array:
        return hidden_states

    def _compute_group(self, group: ForwardGroup) -> mx.array:
        split_points, num_tokens = group.get_split_points(), group.num_tokens
        output_start = num_tokens - group.num_outputs
        boundaries = sorted(
            {0, *split_points, output_start * (output_start > MAX_UNUSED_LOGITS), num_tokens}
        )
        segments = []
        for start, end in pairwise(boundaries):
            token_ids = group.token_ids[:, start:end]
            if can_share_stack(group.get_caches(AttentionCache)):
                logits = self._call_model(token_ids, group.caches)
            else:
                rows = zip(mx.split(token_ids, len(group.caches)), group.caches, strict=True)
                logits = mx.concatenate([self._call_model(row, [cache]) for row, cache in rows])
            segments += [logits[:, max(output_start - start, 0) :]] if end > output_start else []
            for cache in group.get_caches(RecurrentCache) if end in split_points else ():
                cache.keep_checkpoints(group.checkpoint_offsets)
        return mx.concatenate(segments, axis=1) if segments else logits

    def _call_model(self, token_ids: mx.array, caches: Sequence[Sequence[LayerCache]]) -> mx.array:
        group = ForwardGroup(token_ids, caches, 0)
        batch = AttentionBatch(group.get_caches(AttentionCache), group.num_tokens)
        recurrent_caches = group.get_caches(RecurrentCache)
        stack = RecurrentCache.stack_caches(recurrent_caches) if recurrent_caches else None
        arrays = iter(stack.arrays if stack else ())
        layer_indices = iter(range(len(self._slot_counts)))
        # No layer gets `left_padding`. mlx-lm updates it lazily without evaluating it, which pins
        # a buffer for each layer and token until Metal's limit aborts the process.
        layers: list[Any] = [
            ArraysCache.from_state(([next(arrays) for _ in range(count)], None, None))
            if count
            else _AttentionLayerCache(batch, next(layer_indices))
            for count in self._slot_counts
        ]
        logits: mx.array = self._model(token_ids, cache=layers)
        if stack:
            stack.arrays = [
                array for layer in layers if type(layer) is ArraysCache for array in layer.cache
            ]
        for cache in recurrent_caches:
            cache.offset += group.num_tokens
        return logits
