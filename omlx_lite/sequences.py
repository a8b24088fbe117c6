"""Comparing long sequences by slices, which avoids a Python loop over their items."""

from collections.abc import Sequence
from typing import Any


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix of two sequences of the same type."""
    length, max_length = 0, min(len(first), len(second))
    for step in (1024, 32, 1):
        while (
            length + step <= max_length
            and first[length : length + step] == second[length : length + step]
        ):
            length += step
    return length
