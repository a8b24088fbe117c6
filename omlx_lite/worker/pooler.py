"""One request's batches of embedding or reranking: a forward pass, and one vector for each row."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, ConcatenateKVCache, make_prompt_cache

from omlx_lite.engine.pooling import PoolRows
from omlx_lite.models.bert import Encoder
from omlx_lite.types import PoolingMode


class Pooler:
    def __init__(self) -> None:
        # mlx-lm's caches. Ours reserve a block for each row, far more than a short row needs.
        self._prefix_caches: list[Any] = []
        self._partial_caches: list[Any] = []

    def compute_outputs(self, model: Any, operation: PoolRows) -> Any:
        """Return float32 [rows, size], or None unless the rows are complete."""
        request, rows = operation.request, operation.request.rows
        lengths = np.array([len(row.token_ids) for row in rows])
        token_ids = np.zeros((len(rows), lengths.max()), np.uint32)  # padded on the right
        for padded_row, row in zip(token_ids, rows, strict=True):
            padded_row[: len(row.token_ids)] = row.token_ids
        is_token: Any = np.arange(lengths.max()) < lengths[:, None]
        if isinstance(model, Encoder):
            starts = np.array([row.second_segment_start or lengths.max() for row in rows])
            type_ids = (np.arange(lengths.max()) >= starts[:, None]).astype(np.uint32)
            mask = None if is_token.all() else mx.array(is_token[:, None, None])
            hidden = model(mx.array(token_ids), mx.array(type_ids), mask, request.mode == "cls")
        else:
            hidden = self._run_causal_model(model, mx.array(token_ids), operation.stage)
        if operation.stage != "complete":
            return None
        outputs = _pool_states(hidden, mx.array(is_token[..., None]), request.mode)
        if request.model.task == "rerank":
            outputs = _compute_scores(model, outputs, request.score_token_ids)
        return np.array(outputs.astype(mx.float32))

    def _run_causal_model(self, model: Any, token_ids: mx.array, stage: str) -> mx.array:
        def repeat_rows(array: mx.array | None) -> mx.array | None:
            return array if array is None else mx.repeat(array, len(token_ids), axis=0)

        caches = list(map(copy.copy, self._partial_caches or self._prefix_caches)) or [
            cache if isinstance(cache, ArraysCache) else ConcatenateKVCache()
            for cache in make_prompt_cache(model)
        ]
        for cache in caches:
            if isinstance(cache, ArraysCache):
                cache.cache = list(map(repeat_rows, cache.cache))
            else:
                cache.keys, cache.values = tree_map(repeat_rows, cache.state)
        hidden: mx.array = model.model(token_ids, cache=caches)
        self._partial_caches = caches if stage == "partial" else []
        self._prefix_caches = caches if stage == "prefix" else self._prefix_caches
        if stage != "complete":
            mx.eval([c.cache if isinstance(c, ArraysCache) else c.state for c in caches])
        return hidden


def _pool_states(hidden: mx.array, is_token: mx.array, mode: PoolingMode) -> mx.array:
    match mode:
        case "cls":
            return hidden[:, 0]
        case "last":
            return mx.take_along_axis(hidden, is_token.sum(1, keepdims=True) - 1, axis=1)[:, 0]
        case "max":
            return mx.where(is_token, hidden, -mx.inf).max(1)
        case "mean":
            return (is_token.swapaxes(1, 2).astype(hidden.dtype) @ hidden)[:, 0] / is_token.sum(1)


def _compute_scores(model: Any, states: mx.array, score_token_ids: Sequence[int]) -> mx.array:
    if isinstance(model, Encoder):
        return model.compute_scores(states)
    language_model = getattr(model, "language_model", model)
    layer = copy.copy(language_model.get("lm_head", model.model.embed_tokens))
    layer.update(tree_map(lambda rows: rows[mx.array(list(score_token_ids))], layer.parameters()))
    logits: mx.array = getattr(layer, "as_linear", layer)(states.astype(mx.float32))
    return logits[:, :1] - logits[:, 1:]
