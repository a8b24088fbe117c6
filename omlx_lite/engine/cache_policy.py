"""What a request restores from the prefix cache, and which snapshots it leaves there."""

from collections.abc import Iterable
from dataclasses import dataclass

from omlx_lite.cache.block_hash import BLOCK_SIZE, BlockHash
from omlx_lite.cache.eviction import STALE_AGE_NS, compute_priority
from omlx_lite.cache.prefix_cache import CacheEntry, MatchResult, PrefixCache
from omlx_lite.cache.spec import CacheSpec, count_entry_bytes
from omlx_lite.engine.commands import Started
from omlx_lite.engine.request import Request
from omlx_lite.engine.step import FreeState, Operation, RestoreState, RetainState
from omlx_lite.sequences import count_common_prefix

# A hybrid recomputes less than this of a shared prefix, while RAM has space for the snapshots.
SNAPSHOT_INTERVAL = 4 * BLOCK_SIZE
DURABLE_SNAPSHOT_INTERVAL = 32 * BLOCK_SIZE
# A shorter prefix is not worth a snapshot, or waiting for another request to compute it.
MIN_SHARED_PREFIX_TOKENS = 32
# A question after a document is assumed to be at most this long.
QUESTION_TOKENS = 64
MAX_RETAINED_EXCESS_TOKENS = 32 * BLOCK_SIZE


@dataclass(frozen=True)
class RetainedState:
    """The last request's state. The next turn usually takes it over, which copies nothing."""

    request_id: int
    cache_root: BlockHash
    cache_specs: tuple[CacheSpec, ...]
    token_ids: list[int]  # those that may be reused
    num_computed_tokens: int
    capacity: int  # in tokens
    num_bytes: int


class CachePolicy:
    def __init__(self, cache: PrefixCache) -> None:
        self.cache = cache
        self.max_ram_bytes = cache.ram_capacity
        self.retained: RetainedState | None = None
        self._capacities: dict[int, int] = {}  # of the states that running requests took over

    @property
    def retained_bytes(self) -> int:
        return self.retained.num_bytes if self.retained else 0

    def match_prefix(self, request: Request) -> MatchResult:
        # Sampling needs the last position's logits, and prompt logprobs need every position's.
        max_length = len(request.token_ids) - (not request.is_store_only)
        max_length = 0 if request.needs_prompt_logprobs else max_length
        return self.cache.match_prefix(request.hasher, max_length, request.model.requires_snapshot)

    def join_inflight_prefix(
        self, request: Request, offset: int, running: Iterable[Request]
    ) -> bool:
        """Return whether a running request will store a prefix that is deeper than `offset`."""
        for other in running:
            is_same_root = other.cache_root == request.cache_root
            if not (is_same_root and other.is_prefilling) or request.needs_prompt_logprobs:
                continue
            num_shared = count_common_prefix(other.token_ids, request.token_ids)
            if other.is_store_only and offset < num_shared == len(other.token_ids):
                return True
            num_shared = min(num_shared, len(request.token_ids) - 1, other.num_prompt_tokens - 1)
            min_offset = num_shared - MIN_SHARED_PREFIX_TOKENS
            nearby = (o for o in other.snapshot_offsets if min_offset < o <= num_shared)
            shared_offset = max(nearby, default=num_shared)
            is_deeper = shared_offset >= offset + MIN_SHARED_PREFIX_TOKENS
            if is_deeper and shared_offset > other.num_computed_tokens:
                other.snapshot_offsets.add(shared_offset)
                other.transient_offsets.discard(shared_offset)
                return True
        return False

    def restore_state(
        self, request: Request, match: MatchResult, now_ns: int
    ) -> tuple[RestoreState, Started]:
        keys, offset, source_id, num_reused = match.keys, match.offset, None, 0
        if retained := self._get_retained_state(request):
            num_shared = count_common_prefix(retained.token_ids, request.token_ids[:-1])
            if offset <= num_shared == retained.num_computed_tokens:
                keys, offset, num_reused = [], num_shared, num_shared
            elif 0 < offset <= num_shared:  # its keys and values are valid; load only the snapshot
                keys = [key for key in keys[-1:] if key.is_snapshot]
                num_reused = offset - sum(key.num_tokens for key in keys)
            if num_reused:
                source_id, self.retained = retained.request_id, None
                self._capacities[request.id] = retained.capacity
        self.cache.touch_entries({key: now_ns - i for i, key in enumerate(match.keys)})
        request.num_computed_tokens = request.min_rollback_offset = offset
        if request.model.requires_snapshot:
            self._plan_snapshots(request, match)
        operation = RestoreState(request.spec, list(request.token_ids), keys, source_id, num_reused)
        return operation, Started(offset, self.cache.get_tier(keys) if offset else None, now_ns)

    def store_prefix(self, request: Request, offset: int, now_ns: int) -> list[Operation]:
        """Store the request's state at `offset`: its current offset, or a checkpoint."""
        specs, keys = request.model.cache_specs, request.hasher.get_block_keys(offset)
        priority = compute_priority(now_ns, request.spec.is_multi_turn)
        block_bytes = count_entry_bytes(specs, BLOCK_SIZE)
        # Each block has a lower priority than its parent, so eviction starts at the tail.
        entries = [CacheEntry(key, block_bytes, priority - i) for i, key in enumerate(keys)]
        if offset % BLOCK_SIZE or (offset and request.model.requires_snapshot):
            key = request.hasher.get_snapshot_key(offset)
            is_transient = offset in request.transient_offsets
            priority -= len(keys) + STALE_AGE_NS * is_transient
            entries.append(
                CacheEntry(key, count_entry_bytes(specs, key.num_tokens), priority, is_transient)
            )
        if request.spec.is_prefill_ahead:
            new_bytes = sum(entry.num_bytes for entry in entries if entry.key not in self.cache)
            # A predicted prompt may evict only entries that are superseded or stale.
            if not self.cache.has_free_bytes(new_bytes, now_ns - STALE_AGE_NS):
                return []
        return list(self.cache.insert_entries(entries, request.id))

    def release_state(self, request: Request, stores_state: bool, now_ns: int) -> list[Operation]:
        """Store and retain the state of a finished request."""
        offset = request.num_computed_tokens
        if not request.spec.is_prefill_ahead:
            self._supersede_snapshots(request, now_ns)
        request.transient_offsets.clear()
        operations = self.store_prefix(request, offset, now_ns) if stores_state else []
        capacity = max(request.num_tokens + BLOCK_SIZE, self._capacities.pop(request.id, 0))
        num_bytes = capacity * request.model.sizes.token_bytes + request.model.sizes.snapshot_bytes
        if num_bytes > self.max_ram_bytes:
            return [*operations, FreeState(request.id)]
        operations += [*self.free_retained_state(), RetainState(request.id)]
        token_ids = request.token_ids[
            : offset if stores_state else min(offset, request.num_prompt_tokens)
        ]
        self.retained = RetainedState(
            request.id,
            request.cache_root,
            request.model.cache_specs,
            token_ids,
            offset,
            capacity,
            num_bytes,
        )
        return operations

    def discard_state(self, request: Request) -> FreeState:
        self._capacities.pop(request.id, None)
        return FreeState(request.id)

    def free_retained_state(self) -> list[Operation]:
        retained, self.retained = self.retained, None
        return [FreeState(retained.request_id)] if retained else []

    def shrink_to(self, max_bytes: int) -> list[Operation]:
        """Fit the RAM cache and the retained state into `max_bytes`."""
        max_bytes = max(max_bytes, 0)
        is_too_large = self.retained_bytes + self.cache.ram.num_bytes > max_bytes
        operations = self.free_retained_state() if is_too_large else []
        self.cache.ram_capacity = max(0, min(self.max_ram_bytes, max_bytes - self.retained_bytes))
        return [*operations, *self.cache.shrink_ram(max_bytes)]

    def _get_retained_state(self, request: Request) -> RetainedState | None:
        retained, layout = self.retained, (request.cache_root, request.model.cache_specs)
        if not retained or (retained.cache_root, retained.cache_specs) != layout:
            return None
        # A short request would hold far more memory than the budget counts for it.
        is_too_large = retained.capacity > len(request.token_ids) + MAX_RETAINED_EXCESS_TOKENS
        return None if is_too_large or request.needs_prompt_logprobs else retained

    def _plan_snapshots(self, request: Request, match: MatchResult) -> None:
        offsets = request.snapshot_offsets
        start = request.num_computed_tokens
        end = request.num_prompt_tokens
        offsets -= {offset for offset in sorted(offsets)[:-1] if offset < MIN_SHARED_PREFIX_TOKENS}
        if start + BLOCK_SIZE <= match.num_matched_tokens:
            offsets.add(match.num_matched_tokens)  # an earlier prompt diverged from this one here
        # Clients most often change the end of the last message.
        question_offset = end - QUESTION_TOKENS
        if not any(question_offset - BLOCK_SIZE < o < end - 8 for o in (start, *offsets)):
            offsets.add(question_offset)
        periodic_offsets = set(range(SNAPSHOT_INTERVAL, end - 1, SNAPSHOT_INTERVAL)) - offsets
        offsets |= periodic_offsets
        # A first turn's document may get a longer question after a restart.
        min_durable_offset = (
            end if request.spec.is_multi_turn else question_offset - SNAPSHOT_INTERVAL
        )
        request.transient_offsets |= {
            o for o in periodic_offsets if o % DURABLE_SNAPSHOT_INTERVAL and o < min_durable_offset
        }

    def _supersede_snapshots(self, request: Request, now_ns: int) -> None:
        """The conversation has advanced, so most of its earlier snapshots are evicted first."""
        num_cached = min(request.num_cached_tokens or 0, len(request.token_ids))
        hasher = request.hasher
        offsets = list(self.cache.find_snapshot_offsets(hasher, 0, num_cached))
        forks = (
            next((o for o in offsets if o <= fork), None) for fork in request.spec.fork_offsets
        )
        kept_offsets = {num_cached, *request.spec.snapshot_offsets, *forks}
        priority = compute_priority(now_ns, request.spec.is_multi_turn)
        priorities = {key: priority - i for i, key in enumerate(hasher.get_block_keys(num_cached))}
        for offset in offsets:
            key = hasher.get_snapshot_key(offset)
            # Snapshots on a block boundary are periodic, or mark where two prompts diverged.
            if key.num_tokens and offset not in kept_offsets:
                self.cache.supersede_entry(key)
            elif key not in self.cache.transient_keys:
                priorities[key] = priority - num_cached
        self.cache.touch_entries(priorities)
