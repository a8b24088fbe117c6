"""The entries of one tier, in eviction order."""

import heapq
from collections import Counter
from collections.abc import Iterable

from omlx_lite.cache.block_hash import BlockHash, CacheKey

# A priority is the time of last use in nanoseconds, and the lowest is evicted first. An entry of a
# single-turn request counts as this much older, so that it cannot evict a conversation.
SINGLE_TURN_PENALTY_NS = 30 * 60 * 10**9
# An entry that has been unused for this long may give way to a predicted or transient one.
STALE_AGE_NS = 2 * SINGLE_TURN_PENALTY_NS
SUPERSEDED_PRIORITY = 0


def compute_priority(now_ns: int, is_multi_turn: bool) -> int:
    return now_ns - (0 if is_multi_turn else SINGLE_TURN_PENALTY_NS)


class EvictionIndex:
    def __init__(self) -> None:
        self.num_bytes = 0
        self.sizes: dict[CacheKey, int] = {}
        self.priorities: dict[CacheKey, int] = {}
        self._heap: list[tuple[int, CacheKey]] = []  # stale priorities are skipped when popped
        self._snapshot_lengths: dict[BlockHash, Counter[int]] = {}

    def __contains__(self, key: CacheKey) -> bool:
        return key in self.sizes

    def add_entry(self, key: CacheKey, num_bytes: int, priority: int) -> None:
        self.sizes[key] = num_bytes
        self.num_bytes += num_bytes
        self.set_priority(key, priority)
        if key.is_snapshot:
            self._snapshot_lengths.setdefault(key.parent, Counter())[key.num_tokens] += 1

    def remove_entry(self, key: CacheKey) -> None:
        self.num_bytes -= self.sizes.pop(key)
        del self.priorities[key]
        if key.is_snapshot:
            lengths = self._snapshot_lengths[key.parent]
            lengths -= Counter([key.num_tokens])
            if not lengths:
                del self._snapshot_lengths[key.parent]

    def set_priority(self, key: CacheKey, priority: int) -> None:
        self.priorities[key] = priority
        heapq.heappush(self._heap, (priority, key))
        if len(self._heap) > 2 * len(self.priorities) + 1024:
            self._heap = [(priority, key) for key, priority in self.priorities.items()]
            heapq.heapify(self._heap)

    def get_next_victim(self) -> CacheKey:
        while self.priorities.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][1]

    def get_snapshot_lengths(self, parent: BlockHash) -> Iterable[int]:
        return self._snapshot_lengths.get(parent, ())
