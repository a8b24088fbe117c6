"""One request's images, from patches to the inputs of a forward pass."""

from collections.abc import Sequence

import mlx.core as mx

from omlx_lite.cache.block_hash import CacheKey
from omlx_lite.engine.step import EncodeImage
from omlx_lite.images import ImageSpan
from omlx_lite.models.vision import VisionTower


class ImageState:
    def __init__(self, spans: Sequence[ImageSpan]) -> None:
        self.spans = spans
        self.features: dict[int, mx.array] = {}  # by index, until the image has been prefilled
        self.indices_by_key: dict[CacheKey, int] = {}
        self._hidden_states = mx.zeros(0)  # of the image that is being encoded

    def encode_image(self, tower: VisionTower, operation: EncodeImage) -> mx.array | None:
        """Return the features, after the last block."""
        image = self.spans[operation.index].image
        grid = image.num_rows, image.num_columns
        if not operation.start_block:
            assert image.load_pixels
            patches, mean, std = map(mx.array, image.load_pixels())
            pixels = (patches / 255 - mean[:, None]) / std[:, None]
            self._hidden_states = tower.embed_patches(pixels, *grid)
        blocks = operation.start_block, operation.end_block
        self._hidden_states = tower.run_blocks(self._hidden_states, *grid, *blocks)
        is_complete = operation.end_block == len(tower.blocks)
        return tower.merge_patches(self._hidden_states) if is_complete else None

    def set_features(self, index: int, key: CacheKey, features: mx.array) -> None:
        mx.eval(features)
        self.features[index], self.indices_by_key[key] = features, index
        self._hidden_states = mx.zeros(0)

    def overlaps_tokens(self, start: int, end: int) -> bool:
        return any(span.start < end and start < span.end for span in self.spans)

    def take_embeddings(self, start: int, end: int) -> list[tuple[int, mx.array]]:
        """Return the image rows among these tokens, each run with its index from `start`."""
        runs = []
        for index, span in enumerate(self.spans):
            if span.start < end and start < span.end:
                rows = self.features[index][max(start - span.start, 0) : end - span.start]
                runs.append((max(span.start - start, 0), rows))
        self.features = {i: rows for i, rows in self.features.items() if self.spans[i].end > end}
        return runs
