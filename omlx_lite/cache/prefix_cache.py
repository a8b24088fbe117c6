"""Which blocks and snapshots are in RAM and on disk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from omlx_lite.cache.block_hash import BLOCK_SIZE, BlockHasher, CacheKey
from omlx_lite.cache.eviction import SUPERSEDED_PRIORITY, EvictionIndex
from omlx_lite.cache.operations import (
    CacheOperation,
    DeleteFile,
    EvictEntry,
    PersistEntry,
    SetFilePriority,
    StoreEntry,
)
from omlx_lite.types import CacheTier

FILE_HEADER_BYTES = 24


class MatchResult(NamedTuple):
    offset: int  # the deepest at which the sequence can resume
    keys: list[CacheKey]  # the entries to load, in order
    num_matched_tokens: int  # in full blocks, with or without a snapshot to resume from


class CacheEntry(NamedTuple):
    key: CacheKey
    num_bytes: int
    priority: int
    is_transient: bool = False  # not written to disk, unless a request reuses it


class PrefixCache:
    """Methods that change a tier return the operations that carry the change out, in order."""

    def __init__(self, ram_capacity: int, disk_capacity: int) -> None:
        self.ram_capacity, self.disk_capacity = ram_capacity, disk_capacity
        self.ram, self.disk = EvictionIndex(), EvictionIndex()
        self.transient_keys: set[CacheKey] = set()
        self._reprioritized_files: set[CacheKey] = set()

    def __contains__(self, key: CacheKey) -> bool:
        return key in self.ram or key in self.disk

    def match_prefix(
        self, hasher: BlockHasher, max_length: int, requires_snapshot: bool
    ) -> MatchResult:
        """Find the deepest usable offset up to `max_length`. Does not mutate the cache."""
        keys = hasher.get_block_keys(max_length)
        num_blocks = next((i for i, key in enumerate(keys) if key not in self), len(keys))
        num_matched = num_blocks * BLOCK_SIZE
        min_offset = 0 if requires_snapshot else num_matched
        max_offset = min(max_length, num_matched + BLOCK_SIZE - 1)
        offset = next(self.find_snapshot_offsets(hasher, min_offset, max_offset), None)
        if offset is None:
            return MatchResult(min_offset, hasher.get_block_keys(min_offset), num_matched)
        keys = [*hasher.get_block_keys(offset), hasher.get_snapshot_key(offset)]
        return MatchResult(offset, keys, num_matched)

    def find_snapshot_offsets(self, hasher: BlockHasher, start: int, end: int) -> Iterator[int]:
        """Yield the offsets, from `end` down to `start`, at which the sequence has a snapshot."""
        for block_start in range(end - end % BLOCK_SIZE, start - 1, -BLOCK_SIZE):
            parent = hasher.get_parent_hash(block_start)
            lengths = {
                *self.ram.get_snapshot_lengths(parent),
                *self.disk.get_snapshot_lengths(parent),
            }
            for offset in sorted((block_start + length for length in lengths), reverse=True):
                if offset <= end and hasher.get_snapshot_key(offset) in self:
                    yield offset

    def get_tier(self, keys: Iterable[CacheKey]) -> CacheTier:
        return "ram" if all(key in self.ram for key in keys) else "disk"

    def insert_entries(
        self, entries: Sequence[CacheEntry], request_id: int
    ) -> list[CacheOperation]:
        """Insert a sequence's blocks from offset 0, and its snapshot if it has one."""
        fits_in_ram = sum(entry.num_bytes for entry in entries) <= self.ram_capacity
        self.touch_entries(
            {entry.key: entry.priority for entry in entries if not entry.is_transient}
        )
        operations: list[CacheOperation] = []
        for index, (key, num_bytes, priority, is_transient) in enumerate(entries):
            is_persistable = self.disk_capacity and not is_transient
            if key not in self.ram if fits_in_ram else is_persistable and key not in self:
                self.ram.add_entry(key, num_bytes, max(priority, self.disk.priorities.get(key, 0)))
                self.transient_keys.update([key] if is_transient else [])
                operations.append(StoreEntry(key, request_id, index * BLOCK_SIZE))
                operations += self.shrink_ram(self.ram_capacity)
        return operations

    def touch_entries(self, priorities: Mapping[CacheKey, int]) -> None:
        """Mark entries as used. A priority is never lowered."""
        self.transient_keys.difference_update(priorities)
        for key, priority in priorities.items():
            for index in (self.ram, self.disk):
                if index.priorities.get(key, priority) < priority:
                    self._set_priority(index, key, priority)

    def supersede_entry(self, key: CacheKey) -> None:
        for index in (self.ram, self.disk):
            if key in index:
                self._set_priority(index, key, SUPERSEDED_PRIORITY)

    def has_free_bytes(self, num_bytes: int, min_priority: int) -> bool:
        """Return whether a tier can take `num_bytes` and keep all of `min_priority` or more."""

        def get_protected_sizes(index: EvictionIndex) -> dict[CacheKey, int]:
            return {k: n for k, n in index.sizes.items() if index.priorities[k] >= min_priority}

        if self.ram.num_bytes + num_bytes <= self.ram_capacity:
            return True
        ram_sizes = get_protected_sizes(self.ram)
        if sum(ram_sizes.values()) + num_bytes <= self.ram_capacity:
            return True
        all_sizes = ram_sizes | get_protected_sizes(self.disk)
        return sum(all_sizes.values()) + num_bytes <= self.disk_capacity

    def shrink_ram(self, max_bytes: int) -> list[CacheOperation]:
        operations: list[CacheOperation] = []
        while self.ram.num_bytes > max(max_bytes, 0):
            key = self.ram.get_next_victim()
            operations += [*self.persist_entry(key), EvictEntry(key)]
            self._remove_from_ram(key)
        return operations

    def shrink_disk(
        self, max_bytes: int, max_priority: float = float("inf")
    ) -> list[CacheOperation]:
        operations: list[CacheOperation] = []
        while self.disk.num_bytes > max(max_bytes, 0):
            if self.disk.priorities[key := self.disk.get_next_victim()] >= max_priority:
                break
            operations += self.remove_files([key])
        return operations

    def persist_entry(self, key: CacheKey) -> list[CacheOperation]:
        """Copy an entry from RAM to disk, unless that would evict one of higher priority."""
        if not self._is_dirty(key):
            return []
        priority, num_bytes = self.ram.priorities[key], self.ram.sizes[key] + FILE_HEADER_BYTES
        if num_bytes > self.disk_capacity:
            return []
        operations = self.shrink_disk(self.disk_capacity - num_bytes, priority)
        if self.disk.num_bytes + num_bytes <= self.disk_capacity:
            self.disk.add_entry(key, num_bytes, priority)
            operations.append(PersistEntry(key, priority))
        return operations

    def get_dirty_keys(self) -> list[CacheKey]:
        """Return the entries that should be written to disk, in rising priority."""
        return sorted(filter(self._is_dirty, self.ram.sizes), key=self.ram.priorities.__getitem__)

    def persist_priorities(self) -> list[CacheOperation]:
        keys, self._reprioritized_files = self._reprioritized_files, set()
        return [SetFilePriority(key, self.disk.priorities[key]) for key in keys]

    def remove_files(self, keys: Iterable[CacheKey]) -> list[CacheOperation]:
        keys = [key for key in set(keys) if key in self.disk]
        for key in keys:
            self.disk.remove_entry(key)
            self._reprioritized_files.discard(key)
        return [DeleteFile(key) for key in keys]

    def remove_entries(self, keys: Sequence[CacheKey]) -> list[CacheOperation]:
        """Remove entries from both tiers."""
        ram_keys = [key for key in set(keys) if key in self.ram]
        for key in ram_keys:
            self._remove_from_ram(key)
        return [*map(EvictEntry, ram_keys), *self.remove_files(keys)]

    def _is_dirty(self, key: CacheKey) -> bool:
        is_useful = self.ram.priorities.get(key, SUPERSEDED_PRIORITY) != SUPERSEDED_PRIORITY
        is_persistable = self.disk_capacity > 0 and key not in self.transient_keys
        return is_useful and is_persistable and key not in self.disk

    def _remove_from_ram(self, key: CacheKey) -> None:
        self.ram.remove_entry(key)
        self.transient_keys.discard(key)

    def _set_priority(self, index: EvictionIndex, key: CacheKey, priority: int) -> None:
        index.set_priority(key, priority)
        if index is self.disk:
            self._reprioritized_files.add(key)
