"""Decides what each step computes. It has no tensors, callbacks, clock or I/O."""

from collections.abc import Collection
from itertools import repeat

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.engine.cache_policy import CachePolicy
from omlx_lite.engine.commands import (
    AddPoolingRequest,
    AddRequest,
    Command,
    EngineEvent,
    Failed,
    FinishRequest,
    Pooled,
    Resumed,
    ResumeRequest,
    Started,
)
from omlx_lite.engine.draft_policy import Draft, DraftPolicy, get_plain_shape
from omlx_lite.engine.image_policy import ImagePolicy
from omlx_lite.engine.memory_budget import MemoryBudget, MemoryUser
from omlx_lite.engine.pooling import PoolingProgress, PoolingQueue, PoolRows
from omlx_lite.engine.request import EngineRequest, Request
from omlx_lite.engine.request_step import append_prompt_logprobs, append_tokens, schedule_tokens
from omlx_lite.engine.residency import Residency
from omlx_lite.engine.step import (
    ClearDisk,
    EncodeImage,
    FreeState,
    LoadModel,
    ModelRunnerOutput,
    Operation,
    RollbackState,
    ScheduledRequest,
    SchedulerOutput,
)
from omlx_lite.engine.token_budget import TokenBudget, divide_token_budget
from omlx_lite.model_info import ModelInfo
from omlx_lite.sequences import count_common_prefix
from omlx_lite.units import format_size

MAX_NUM_SEQS = 16
MAX_PREFILL_AHEAD_REQUESTS = 16


class Scheduler:
    def __init__(
        self, memory: MemoryBudget, policy: CachePolicy, token_budget: TokenBudget
    ) -> None:
        self.memory, self.policy, self.token_budget = memory, policy, token_budget
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}  # in order of admission
        self.prefill_ahead_queue: list[Request] = []
        self.pooling = PoolingQueue()
        self.operations: list[Operation] = []  # for the next step
        self._image_policy = ImagePolicy(policy.cache, token_budget, self.operations)
        self._residency = Residency(memory, policy, self.operations)
        self.num_computed_tokens = self.num_prefill_ahead_tokens = self.num_preemptions = 0
        self._events: list[tuple[int, EngineEvent]] = []
        self._restores: dict[int, Started] = {}  # not yet confirmed by the runner
        self._scheduled: dict[int, ScheduledRequest] = {}  # in the last step
        self._draft_policy = DraftPolicy()
        self._now_ns, self._is_oldest_due = 0, False

    @property
    def has_work(self) -> bool:
        if self.operations or self._has_active_requests:
            return True
        # Beside a paused request, the waiting ones need the memory that it holds.
        may_start = not self.running and bool(self.waiting or self.prefill_ahead_queue)
        return may_start or self.pooling.has_work

    @property
    def _has_active_requests(self) -> bool:
        return any(not r.is_paused or r.unstored_offsets for r in self.running.values())

    @property
    def needs_output(self) -> bool:
        """Whether to wait for the last step before the next. Only plain decode steps overlap."""
        requests = [
            request
            for entry in self._scheduled.values()
            if (request := self.running.get(entry.request_id))
            and request.is_decoding
            and request.num_pending_tokens
            and request.num_tokens > request.num_prompt_tokens + 1
            and (entry.num_tokens, entry.num_draft_tokens) == (1, 0)
        ]
        if not requests or len(requests) < len(self._scheduled):
            return True
        return any(draft.width for draft in self._draft_policy.plan_drafts(requests)[1])

    def handle_command(self, command: Command, now_ns: int) -> None:
        """Call it only when no token is in flight."""
        self._now_ns = now_ns
        self._store_snapshots()
        match command:
            case AddRequest(spec) if spec.is_prefill_ahead:
                self.prefill_ahead_queue.append(Request(spec))
                del self.prefill_ahead_queue[:-MAX_PREFILL_AHEAD_REQUESTS]
            case AddRequest(spec, grammar):
                self.waiting[spec.id] = Request(spec, grammar)
                self._interrupt_prefill_ahead(self.waiting[spec.id])
            case AddPoolingRequest(pooling_spec):
                self.pooling.requests[pooling_spec.id] = PoolingProgress(pooling_spec)
            case ResumeRequest(request_id, output_token_ids, max_tokens, grammar):
                if request := self.running.get(request_id) or self.waiting.get(request_id):
                    request.grammar = grammar
                    self._resume_request(request, list(output_token_ids), max_tokens)
            case FinishRequest(request_id, num_stored_tokens):
                self.waiting.pop(request_id, None)
                self._remove_pooling_request(request_id)
                if request := self.running.get(request_id):
                    self._finish_request(request, num_stored_tokens)

    def schedule_step(self, now_ns: int) -> SchedulerOutput:
        self._now_ns = now_ns
        self._store_snapshots()
        for request in list(self.running.values()):
            if request.is_store_only and not request.is_prefilling:
                self._release_request(request, stores_state=True)
        if not self._reclaim_memory():
            self._admit_requests()
        self._schedule_pooling()
        decoding = [r for r in self.running.values() if r.is_decoding and r.num_pending_tokens]
        prefilling = [request for request in self.running.values() if request.is_prefilling]
        chunk_sizes = self._divide_token_budget(prefilling, bool(decoding))
        chunk_sizes = [
            self._image_policy.schedule_images(request, n, len(self.running) > 1, now_ns)
            for request, n in zip(prefilling, chunk_sizes, strict=True)
        ]
        shape, drafts = None, [Draft()] * len(decoding)
        if not any(request.num_inflight_tokens for request in decoding):
            shape, drafts = self._draft_policy.plan_drafts(decoding)
        elif not prefilling:
            shape = get_plain_shape(decoding)
        scheduled = list(map(schedule_tokens, decoding, repeat(1), drafts))
        for request, num_tokens in zip(prefilling, chunk_sizes, strict=True):
            scheduled += [schedule_tokens(request, num_tokens, Draft())] if num_tokens else []
            self.num_prefill_ahead_tokens += num_tokens * request.spec.is_prefill_ahead
        self.num_computed_tokens += len(decoding) + sum(chunk_sizes)
        self._scheduled = {entry.request_id: entry for entry in scheduled}
        operations = self.operations.copy()
        self.operations.clear()
        is_uniform = shape and all(entry.num_draft_tokens == shape.width for entry in scheduled)
        return SchedulerOutput(
            operations, scheduled, shape if is_uniform and not prefilling else None
        )

    def record_step_time(self, step: SchedulerOutput, seconds: float) -> None:
        """The caller measures, so that the scheduler needs no clock."""
        if any(isinstance(op, EncodeImage | LoadModel | PoolRows) for op in step.operations):
            return
        if not step.shape:
            self.token_budget.record_step(sum(e.num_tokens for e in step.scheduled), seconds)
        elif step.scheduled and not step.operations:
            self._draft_policy.costs.record_step(step.shape, seconds)

    def update_from_output(self, output: ModelRunnerOutput) -> list[tuple[int, EngineEvent]]:
        """Return the events for each request id, in order."""
        self.operations += self.policy.cache.remove_entries(output.lost_keys)
        for root_hash in output.failed_models:
            self.memory.weight_bytes.pop(root_hash, None)
        for request_id, message in output.errors.items():
            self.fail_request(request_id, message)
        for request_id in self.running.keys() & output.failed_restores:
            self._requeue_request(self.running[request_id])
        for request_id, started in self._restores.items():
            if (request := self.running.get(request_id)) and request.num_cached_tokens is None:
                request.num_cached_tokens = started.num_cached_tokens
                self._events.append((request_id, started))
        self._restores = {}
        self._events += [(request_id, Pooled(rows)) for request_id, rows in output.pooled.items()]
        for request in self.running.values():
            entry, events = self._scheduled.get(request.id), list[EngineEvent]()
            if entry and request.id in output.prompt_logprobs:
                events += append_prompt_logprobs(request, entry, output.prompt_logprobs[request.id])
            events += append_tokens(request, entry, output.tokens.get(request.id, []))
            self._events += [(request.id, event) for event in events]
        all_events, self._events = self._events, []
        return all_events

    def fail_request(self, request_id: int, message: str) -> None:
        """Nothing more of a failed request is stored."""
        self.waiting.pop(request_id, None)
        self._remove_pooling_request(request_id)
        if request := self.running.pop(request_id, None):
            self.operations.append(self.policy.discard_state(request))
        if self.policy.retained and self.policy.retained.request_id == request_id:
            self.operations += self.policy.free_retained_state()
        self._events.append((request_id, Failed(message)))

    def load_model(self, model: ModelInfo, now_ns: int) -> bool:
        """Return whether it fits beside the running requests."""
        self._now_ns = now_ns
        if does_fit := self._reserve_memory(Request(EngineRequest(model, []))):
            self._residency.load_model(model, now_ns)
        return does_fit

    def unload_model(self, root_hashes: Collection[BlockHash]) -> bool:
        """Return False, and unload nothing, if a request needs the model."""
        requests: list[MemoryUser] = [
            *self.waiting.values(),
            *self.running.values(),
            *self.pooling.requests.values(),
        ]
        users = [r for r in requests if r.model.weight_bytes_by_hash.keys() & root_hashes]
        if not all(isinstance(request, Request) and request.is_store_only for request in users):
            return False
        if users:
            self.cancel_store_only_requests()
        self._residency.unload_parts(root_hashes)
        return True

    def unload_idle_model(self, max_last_used_ns: int) -> None:
        root_hash = self.memory.find_unused_model(self._list_memory_users())
        if root_hash and self.memory.last_used_ns[root_hash] <= max_last_used_ns:
            self.unload_model([root_hash])

    def cancel_store_only_requests(self) -> None:
        self.prefill_ahead_queue.clear()
        for request in [request for request in self.running.values() if request.is_store_only]:
            self.operations.append(self.policy.discard_state(self.running.pop(request.id)))

    def clear_cache(self) -> None:
        self.cancel_store_only_requests()
        cache = self.policy.cache
        self.operations += cache.remove_entries([*cache.ram.sizes, *cache.disk.sizes])
        self.operations += [*self.policy.free_retained_state(), ClearDisk()]

    def _resume_request(
        self, request: Request, output_token_ids: list[int], max_tokens: int
    ) -> None:
        token_ids = [*request.spec.prompt_token_ids, *output_token_ids]
        max_offset = min(count_common_prefix(request.token_ids, token_ids), len(token_ids) - 1)
        request.set_token_ids(token_ids)
        request.max_total_tokens, request.is_paused = request.num_prompt_tokens + max_tokens, False
        if request.id in self.running and not self._rollback_request(request, max_offset):
            self._requeue_request(request)
        self._events.append((request.id, Resumed()))

    def _finish_request(self, request: Request, num_stored_tokens: int) -> None:
        num_tokens = request.num_prompt_tokens + num_stored_tokens
        stores_output = num_stored_tokens and request.has_output
        if stores_output and request.find_rollback_offset(num_tokens) is not None:
            del request.token_ids[num_tokens:]
            request.is_store_only, request.is_paused = True, False
            self._rollback_request(request, num_tokens)
        if not (request.is_store_only and request.is_prefilling):
            is_cancelled_prefill = request.is_prefilling and not request.has_output
            self._release_request(request, request.is_store_only or is_cancelled_prefill)

    def _rollback_request(self, request: Request, max_offset: int) -> bool:
        if (offset := request.find_rollback_offset(max_offset)) is None:
            return False
        request.num_computed_tokens = offset
        request.min_rollback_offset = min(request.min_rollback_offset, offset)
        request.checkpoint_offsets = [o for o in request.checkpoint_offsets if o <= offset]
        output_token_ids = request.token_ids[request.num_prompt_tokens :]
        self.operations.append(RollbackState(request.id, offset, output_token_ids))
        return True

    def _release_request(self, request: Request, stores_state: bool) -> None:
        del self.running[request.id]
        self.memory.mark_used(request.model, self._now_ns)
        self.operations += self.policy.release_state(request, stores_state, self._now_ns)

    def _requeue_request(self, request: Request) -> None:
        """Free a request's state. It is restored or recomputed when it is admitted again."""
        self.operations.append(self.policy.discard_state(self.running.pop(request.id)))
        request.num_computed_tokens = request.num_inflight_tokens = 0
        request.unstored_offsets, request.checkpoint_offsets, request.encoded_blocks = [], [], {}
        if not request.is_store_only:
            self.waiting = {request.id: request, **self.waiting}

    def _interrupt_prefill_ahead(self, new_request: Request) -> None:
        """A request takes over a prediction that is its prefix. Others wait until idle."""

        def is_prefix(request: Request) -> bool:
            num_shared = count_common_prefix(request.token_ids, new_request.token_ids)
            is_same_root = request.cache_root == new_request.cache_root
            return is_same_root and num_shared == len(request.token_ids)

        for request in [r for r in self.running.values() if r.spec.is_prefill_ahead]:
            self._release_request(request, stores_state=True)
            if request.is_prefilling:
                self.prefill_ahead_queue.insert(0, Request(request.spec.with_new_id()))
        self.prefill_ahead_queue = [r for r in self.prefill_ahead_queue if not is_prefix(r)]

    def _store_snapshots(self) -> None:
        """Runs one step after they were computed, so that the first token never waits for it."""
        for request in self.running.values():
            while request.unstored_offsets:
                offset = request.unstored_offsets.pop(0)
                self.operations += self.policy.store_prefix(request, offset, self._now_ns)

    def _reclaim_memory(self) -> bool:
        """Preempt the newest requests until the others fit the budget. Return whether any was."""
        num_running = len(self.running)
        while not self._reserve_memory():
            if not (candidates := [r for r in self.running.values() if not r.is_paused][1:]):
                self.operations += self.policy.shrink_to(0)
                break
            self._requeue_request(candidates[-1])
            self.num_preemptions += 1
        return len(self.running) < num_running

    def _list_memory_users(self) -> list[MemoryUser]:
        return [*self.running.values(), *self.pooling.list_admitted()]

    def _reserve_memory(self, *new_requests: MemoryUser) -> bool:
        return self._residency.reserve_memory([*self._list_memory_users(), *new_requests])

    def _admit_requests(self) -> None:
        for request in list(self.waiting.values()):
            if len(self.running) >= MAX_NUM_SEQS:
                return
            offset = self.policy.match_prefix(request).offset
            if self.policy.join_inflight_prefix(request, offset, self.running.values()):
                continue
            if self._reserve_memory(request) or (
                self.pooling.suspend_requests() and self._reserve_memory(request)
            ):
                self._start_request(self.waiting.pop(request.id))
            elif self.running:
                return  # smaller requests behind it would starve it
            else:
                size = format_size(request.estimate_bytes())
                message = f"{request.num_tokens} tokens need {size}, which exceeds --memory"
                self.fail_request(request.id, message)
        while self.prefill_ahead_queue and not self.running:
            request = self.prefill_ahead_queue.pop(0)
            if self._residency.is_loaded(request.model) and self._reserve_memory(request):
                self._start_request(request)

    def _schedule_pooling(self) -> None:
        has_chats, now_ns = self._has_active_requests, self._now_ns
        for request in self.pooling.list_candidates(now_ns, has_chats):
            if request.is_admitted or self._reserve_memory(request):
                request.is_admitted = True
                self._residency.load_model(request.model, now_ns)
                free_bytes = self.memory.get_free_bytes(self._list_memory_users())
                scratch_bytes = min(free_bytes, self.memory.max_scratch_bytes)
                self.operations.append(
                    self.pooling.take_batch(request, now_ns, has_chats, scratch_bytes)
                )
                return

    def _remove_pooling_request(self, request_id: int) -> None:
        if self.pooling.requests.pop(request_id, None):
            self.operations.append(FreeState(request_id))

    def _start_request(self, request: Request) -> None:
        self._residency.load_model(request.model, self._now_ns)
        match = self.policy.match_prefix(request)  # again: reserving memory may have evicted
        operation, self._restores[request.id] = self.policy.restore_state(
            request, match, self._now_ns
        )
        self.operations.append(operation)
        self.running[request.id] = request

    def _divide_token_budget(self, requests: list[Request], has_decodes: bool) -> list[int]:
        counts = [request.num_pending_tokens for request in requests]
        if any(request.spec.is_prefill_ahead for request in requests):  # it runs alone
            return [min(counts[0], self.token_budget.prefill_ahead)]
        chunk_sizes = divide_token_budget(
            counts, self.token_budget, has_decodes, self._is_oldest_due
        )
        self._is_oldest_due = chunk_sizes[:1] == [0]
        free_bytes = self.memory.get_free_bytes(self._list_memory_users()) if requests else 0
        return self.memory.clamp_chunk_sizes(requests, chunk_sizes, free_bytes)
