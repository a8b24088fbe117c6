"""The step loop. All of it runs on the engine thread."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from omlx_lite.cache.block_hash import BlockHash, CacheKey
from omlx_lite.cache.prefix_cache import PrefixCache
from omlx_lite.engine.cache_policy import CachePolicy
from omlx_lite.engine.commands import Command, EngineEvent, FinishRequest
from omlx_lite.engine.memory_budget import MemoryBudget
from omlx_lite.engine.scheduler import Scheduler
from omlx_lite.engine.step import ModelRunner, ScheduledRequest
from omlx_lite.engine.token_budget import TokenBudget
from omlx_lite.errors import SetupError
from omlx_lite.model_info import ModelInfo
from omlx_lite.settings import Settings
from omlx_lite.storage.disk_cache import DiskCache

# The delay saves SSD writes: in a tool loop, most snapshots are superseded within seconds.
WRITE_DELAY_SECONDS = 5.0
DISK_CHECK_INTERVAL_SECONDS = 1.0
PREFILL_AHEAD_SHUTDOWN_SECONDS = 2.0
FLUSH_TIMEOUT_SECONDS = 15.0

EventSink = Callable[[Mapping[int, list[EngineEvent]]], None]


@dataclass(frozen=True)
class EngineStatus:
    """An immutable copy, for other threads."""

    computed_tokens: dict[int, int]  # by running request
    weight_bytes: dict[BlockHash, int]  # by loaded model
    state_bytes: int
    active_bytes: int
    ram_cache_bytes: int
    disk_cache_bytes: int
    bytes_written: int
    num_prefill_ahead_tokens: int
    num_computed_tokens: int
    num_preemptions: int


class EngineCore:
    def __init__(
        self,
        settings: Settings,
        memory: MemoryBudget,
        runner: ModelRunner,
        disk: DiskCache,
        token_budget: TokenBudget,
    ) -> None:
        self.runner, self._settings, self._disk = runner, settings, disk
        ram_capacity = memory.total_bytes // 3 if settings.ram_cache is None else settings.ram_cache
        self._cache = PrefixCache(ram_capacity, settings.disk_cache)
        self.scheduler = Scheduler(memory, CachePolicy(self._cache), token_budget)
        self.emit_events: EventSink = lambda events: None
        self._is_overlapped = False  # the last step is unread
        self._dirty_keys: list[CacheKey] | None = None  # None: not listed since the last request
        self._last_command_time = self._last_disk_check_time = time.monotonic()
        if settings.disk_cache:
            for entry in disk.scan_entries():
                self._cache.disk.add_entry(*entry)
            self._update_disk_capacity()

    def handle_command(self, command: Command) -> None:
        self._collect_output()
        self.scheduler.handle_command(command, time.time_ns())
        self._last_command_time, self._dirty_keys = time.monotonic(), None

    def run_step(self) -> None:
        start_time = time.perf_counter()
        if time.monotonic() - self._last_disk_check_time > DISK_CHECK_INTERVAL_SECONDS:
            self._update_disk_capacity()
        step, is_overlapped = self.scheduler.schedule_step(time.time_ns()), self._is_overlapped
        self.runner.execute_model(step)
        # The previous step's tokens are read while the device runs this one.
        self._collect_output()
        self.runner.sample_tokens(self._compute_bitmasks(step.scheduled))
        self._is_overlapped = not self.scheduler.needs_output
        is_steady = self._is_overlapped == is_overlapped  # or it waits for two steps, or for none
        if not self._is_overlapped:
            self._collect_output()
        if is_steady:
            self.scheduler.record_step_time(step, time.perf_counter() - start_time)

    def run_idle_tasks(self) -> None:
        """Queue the unloading of an unused model, and the write of one cache entry."""
        if timeout := self._settings.unload_after:
            self.scheduler.unload_idle_model(time.time_ns() - int(timeout * 1e9))
        if time.monotonic() - self._last_command_time > WRITE_DELAY_SECONDS:
            self._persist_next_entry()

    @property
    def has_dirty_entries(self) -> bool:
        return bool(self._dirty_keys)

    def clear_cache(self) -> None:
        self._collect_output()
        self.scheduler.clear_cache()
        self.run_step()

    def load_model(self, model: ModelInfo) -> None:
        self._collect_output()
        if not self.scheduler.load_model(model, time.time_ns()):
            raise SetupError("The model does not fit into --memory beside the running requests.")
        self.run_step()
        if error := self.runner.load_errors.get(model.root_hash):
            raise SetupError(f"The model cannot be loaded: {error}.")

    def unload_model(self, model: ModelInfo) -> bool:
        """Return False if a request needs it."""
        self._collect_output()
        all_parts = replace(model, uses_tower=True).weight_bytes_by_hash
        is_unloaded = self.scheduler.unload_model(all_parts)
        self.run_step()
        return is_unloaded

    def get_status(self) -> EngineStatus:
        scheduler, requests = self.scheduler, self.scheduler.running.values()
        return EngineStatus(
            computed_tokens={request.id: request.num_computed_tokens for request in requests},
            weight_bytes=dict(scheduler.memory.weight_bytes),
            state_bytes=sum(request.estimate_bytes() for request in requests)
            + scheduler.policy.retained_bytes,
            active_bytes=self.runner.get_active_bytes(),
            ram_cache_bytes=self._cache.ram.num_bytes,
            disk_cache_bytes=self._cache.disk.num_bytes,
            bytes_written=self._disk.bytes_written,
            num_prefill_ahead_tokens=scheduler.num_prefill_ahead_tokens,
            num_computed_tokens=scheduler.num_computed_tokens,
            num_preemptions=scheduler.num_preemptions,
        )

    def flush_cache(self) -> None:
        """Finish all requests, and write the RAM cache to disk."""
        scheduler, start_time = self.scheduler, time.monotonic()
        scheduler.pooling.requests.clear()
        for request in [*scheduler.waiting.values(), *scheduler.running.values()]:
            if not request.is_store_only:
                self.handle_command(FinishRequest(request.id))
        while scheduler.has_work and time.monotonic() - start_time < PREFILL_AHEAD_SHUTDOWN_SECONDS:
            self.run_step()
        scheduler.cancel_store_only_requests()
        self._dirty_keys = None
        while self._dirty_keys != [] and time.monotonic() - start_time < FLUSH_TIMEOUT_SECONDS:
            self._persist_next_entry()
            self.run_step()
        self._disk.wait_for_writes()

    def _collect_output(self) -> None:
        self._is_overlapped = False
        events: defaultdict[int, list[EngineEvent]] = defaultdict(list)
        for request_id, event in self.scheduler.update_from_output(self.runner.get_output()):
            events[request_id].append(event)
        if events:
            self.emit_events(events)

    def _compute_bitmasks(self, scheduled: list[ScheduledRequest]) -> dict[int, bytes]:
        bitmasks = {}
        for entry in scheduled:
            request = self.scheduler.running.get(entry.request_id)
            if request and request.grammar and entry.is_sampled and not request.is_paused:
                draft = self.runner.get_draft_token_ids(request.id)
                try:
                    bitmasks[request.id] = request.grammar.compute_bitmasks(
                        request.token_ids, draft
                    )
                except ValueError as error:
                    self.scheduler.fail_request(request.id, str(error))
        return bitmasks

    def _persist_next_entry(self) -> None:
        cache, operations = self._cache, self.scheduler.operations
        if self._dirty_keys is None:
            self._update_disk_capacity()
            operations += [
                *cache.remove_files(self._disk.find_missing_keys()),
                *cache.persist_priorities(),
            ]
            self._dirty_keys = cache.get_dirty_keys()
        if self._dirty_keys:
            operations += cache.persist_entry(self._dirty_keys.pop())

    def _update_disk_capacity(self) -> None:
        if max_bytes := self._settings.disk_cache:
            available_bytes = self._cache.disk.num_bytes + self._disk.get_free_bytes()
            self._cache.disk_capacity = max(0, min(max_bytes, available_bytes))
            self.scheduler.operations += self._cache.shrink_disk(self._cache.disk_capacity)
        self._last_disk_check_time = time.monotonic()
