"""One request's layer caches: one for each spec."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from omlx_lite.cache.spec import (
    AttentionSpec,
    CacheSpec,
    DraftSpec,
    QuantizedAttentionSpec,
    RecurrentSpec,
)
from omlx_lite.models.draft_cache import DraftCache
from omlx_lite.models.layer_cache import AttentionCache, LayerCache, RecurrentCache

_CACHE_CLASSES: dict[type, Callable[[Any], LayerCache]] = {
    AttentionSpec: AttentionCache,
    QuantizedAttentionSpec: AttentionCache,
    RecurrentSpec: RecurrentCache,
    DraftSpec: DraftCache,
}


class RequestCache:
    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        self.specs, self.groups = specs, [_CACHE_CLASSES[type(spec)](spec) for spec in specs]
        self.draft = next((group for group in self.groups if isinstance(group, DraftCache)), None)

    @property
    def offset(self) -> int:
        return self.groups[0].offset

    def get_arrays(self) -> list[mx.array]:
        return [array for group in self.groups for array in group.get_arrays()]

    def rollback_to(self, offset: int) -> None:
        for group in self.groups:
            group.rollback_to(offset)
