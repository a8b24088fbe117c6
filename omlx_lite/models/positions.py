"""Rotary positions. An image's tokens have a time, a row and a column (interleaved M-RoPE)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from omlx_lite.images import ImageSpan


@dataclass(frozen=True)
class Positions:
    """Those of the tokens in one forward group."""

    starts: Any  # an int, or an array with one for each request
    grid: mx.array | None = None  # [3, tokens], if its one request has image tokens in this step
    sections: Sequence[int] = ()  # how many frequencies follow each of the three axes

    def rotate_states(self, rope: Any, states: mx.array, num_skipped: int = 0) -> mx.array:
        """`states` is [requests, heads, tokens, head_dim], without the first `num_skipped`."""
        if self.grid is None:
            starts = self.starts + num_skipped if num_skipped else self.starts
            return rope(states, offset=starts)  # type: ignore[no-any-return]
        # As rows of a batch, the tokens can each have an offset of their own.
        tokens, axes = states.swapaxes(0, 2), np.zeros(states.shape[-1], np.int32)
        for axis in (1, 2):
            frequencies = np.arange(rope.dims // 2)[axis : 3 * self.sections[axis] : 3]
            axes[frequencies] = axes[frequencies + rope.dims // 2] = axis
        rotated = [rope(tokens, offset=offsets) for offsets in self.grid[:, num_skipped:]]
        by_column = mx.where(mx.array(axes == 2), rotated[2], rotated[0])
        return mx.where(mx.array(axes == 1), rotated[1], by_column).swapaxes(0, 2)


def create_text_positions(starts: Sequence[int]) -> Positions:
    return Positions(starts[0] if len(starts) == 1 else mx.array(list(starts)))


def get_text_position(spans: Sequence[ImageSpan], offset: int) -> int:
    """An image advances the position by its longer side, and not by its number of tokens."""
    images = (span.image for span in spans if span.end <= offset)
    return offset + sum(max(i.num_rows, i.num_columns) - i.num_tokens for i in images)


def compute_position_grid(spans: Sequence[ImageSpan], start: int, end: int) -> mx.array:
    grid = np.tile(np.arange(end - start) + get_text_position(spans, start), (3, 1))
    for span in spans:
        if span.start < end and start < span.end:
            first, last = max(span.start, start), min(span.end, end)
            rows, columns = np.divmod(np.arange(first, last) - span.start, span.image.num_columns)
            origin = get_text_position(spans, span.start)
            grid[:, first - start : last - start] = origin + np.stack([0 * rows, rows, columns])
            grid[:, last - start :] = get_text_position(spans, last) + np.arange(end - last)
    return mx.array(grid, mx.int32)
