"""Executes each SchedulerOutput. An error fails only the requests that it concerns."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import assert_never

import mlx.core as mx

from omlx_lite.cache.block_hash import BlockHash, CacheKey
from omlx_lite.cache.operations import (
    DeleteFile,
    EvictEntry,
    PersistEntry,
    SetFilePriority,
    StoreEntry,
)
from omlx_lite.cache.spec import ImageSpec
from omlx_lite.engine.pooling import PoolRows
from omlx_lite.engine.step import (
    ClearDisk,
    EncodeImage,
    FreeState,
    LoadImage,
    LoadModel,
    ModelRunnerOutput,
    Operation,
    RestoreState,
    RetainState,
    RollbackState,
    SchedulerOutput,
    UnloadModel,
)
from omlx_lite.errors import summarize_error
from omlx_lite.model_info import ModelInfo
from omlx_lite.models import loader
from omlx_lite.models.layer_cache import describe_array, get_dtype
from omlx_lite.models.request_cache import RequestCache
from omlx_lite.models.sharding import broadcast_array
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.types import Task
from omlx_lite.worker.drafter import Drafter
from omlx_lite.worker.model_step import ModelStep, StepEntry
from omlx_lite.worker.payload_store import LostEntriesError, PayloadStore
from omlx_lite.worker.pooler import Pooler
from omlx_lite.worker.request_state import RequestState
from omlx_lite.worker.weight_store import WeightStore

log = logging.getLogger(__name__)


class MlxModelRunner:
    def __init__(self, payload_store: PayloadStore, wires_weights: bool = False) -> None:
        self.payload_store, self.weights = payload_store, WeightStore(wires_weights)
        self.load_progress, self.load_errors = self.weights.load_progress, self.weights.load_errors
        self.states: dict[int, RequestState] = {}
        self._poolers: defaultdict[int, Pooler] = defaultdict(Pooler)
        self._unsampled_steps: dict[BlockHash, ModelStep] = {}
        self._unread_steps: dict[BlockHash, ModelStep] = {}
        self.output = ModelRunnerOutput()

    @property
    def has_unread_step(self) -> bool:
        return bool(self._unread_steps)

    def check_files(
        self, name: str | None, is_head: bool, files: ModelFiles, digest: bytes
    ) -> None:
        """There is no other rank to compare with."""

    def inspect_model(self, files: ModelFiles, digest: bytes, task: Task) -> ModelInfo:
        return loader.inspect_model(files, digest, task)

    def has_head_weights(self, files: ModelFiles) -> bool:
        return loader.has_head_weights(files)

    def attach_head(self, model: ModelInfo, files: ModelFiles, digest: bytes) -> ModelInfo:
        return loader.attach_head(model, files, digest)

    def attach_tower(self, model: ModelInfo) -> ModelInfo:
        return loader.attach_tower(model)

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        for operation in scheduler_output.operations:
            self.execute_operation(operation)
        entries: defaultdict[BlockHash, list[StepEntry]] = defaultdict(list)
        for scheduled in scheduler_output.scheduled:
            if state := self.states.get(scheduled.request_id):
                entries[state.request.model.root_hash].append(StepEntry(scheduled, state))
        for root_hash, model_entries in entries.items():
            step = ModelStep(self.weights.modules[root_hash], model_entries)
            with self._isolate_errors(_list_request_ids(step)):
                states = (entry.state for entry in model_entries)
                step.start_drafting({s: d for s in states if (d := self._get_drafter(s))})
                step.start_forward(self._unread_steps.get(root_hash))
                self.output.prompt_logprobs |= step.read_prompt_logprobs()
                self._unsampled_steps[root_hash] = step

    def get_draft_token_ids(self, request_id: int) -> list[int]:
        entries = (entry for step in self._unsampled_steps.values() for entry in step.entries)
        return next((e.read_draft_ids() for e in entries if e.state.request.id == request_id), [])

    def sample_tokens(self, bitmasks: Mapping[int, bytes]) -> None:
        steps, self._unsampled_steps = self._unsampled_steps, {}
        for root_hash, step in steps.items():
            with self._isolate_errors(_list_request_ids(step)):
                step.start_sampling(bitmasks)
                self._unread_steps[root_hash] = step

    def get_output(self) -> ModelRunnerOutput:
        steps, self._unread_steps = self._unread_steps, {}
        for step in steps.values():
            with self._isolate_errors(_list_request_ids(step)):
                self.output.tokens |= step.read_tokens()
        output, self.output = self.output, ModelRunnerOutput()
        return output

    def get_active_bytes(self) -> int:
        return mx.get_active_memory()

    def close(self) -> None:
        self.weights.modules, self.states, self.payload_store.payloads = {}, {}, {}
        self._unsampled_steps, self._unread_steps = {}, {}
        self._poolers.clear()
        mx.clear_streams()  # at thread exit, this would race with the interpreter's and abort it

    def execute_operation(self, operation: Operation) -> None:
        store = self.payload_store
        match operation:
            case (
                RollbackState(request_id)
                | RetainState(request_id)
                | EncodeImage(request_id)
                | LoadImage(request_id)
            ) if request_id not in self.states:
                pass  # the request has failed, which the scheduler does not know yet
            case StoreEntry(key, request_id) if request_id not in self.states:
                self.output.lost_keys.append(key)
            case LoadModel(model):
                self.output.failed_models += self.weights.load_model(model)
            case UnloadModel(root_hash):
                self.weights.unload_part(root_hash)
            case ClearDisk():
                store.disk.clear_entries()
            case RestoreState():
                with self._isolate_errors([operation.request.id]):
                    self._restore_state(operation)
            case RollbackState(request_id, offset, output_token_ids):
                with self._isolate_errors([request_id]):
                    self.states[request_id].cache.rollback_to(offset)
                    self.states[request_id].set_output(output_token_ids)
            case RetainState(request_id):
                with self._isolate_errors([request_id]):
                    cache = self._complete_cache(request_id)
                    for group in cache.groups:
                        group.detach_arrays()
                    mx.eval(cache.get_arrays())
            case FreeState(request_id):
                self.states.pop(request_id, None)
                self._poolers.pop(request_id, None)
            case PoolRows(request):
                with self._isolate_errors([request.id]):
                    self._pool_rows(operation)
            case EncodeImage(request_id) | LoadImage(request_id):
                with self._isolate_errors([request_id]):
                    self._prepare_image(operation)
            case StoreEntry(key, request_id, start):
                with self._isolate_errors([request_id]):
                    self._store_entry(key, request_id, start)
                self.output.lost_keys += [] if key in store.payloads else [key]
            case EvictEntry(key):
                store.payloads.pop(key, None)
            case PersistEntry(key, priority):
                if key in store.payloads:
                    store.persist_entry(key, priority)
            case SetFilePriority(key, priority):
                store.disk.set_priority(key, priority)
            case DeleteFile(key):
                store.disk.delete_entry(key)
            case _:
                assert_never(operation)

    def _get_drafter(self, state: RequestState) -> Drafter | None:
        model, modules = state.request.model, self.weights.modules
        if model.head and model.head.root_hash in modules:
            return Drafter(modules[model.root_hash], modules[model.head.root_hash])
        return None

    def _complete_cache(self, request_id: int) -> RequestCache:
        state = self.states[request_id]
        if drafter := self._get_drafter(state):
            drafter.update_cache(state)
        return state.cache

    def _restore_state(self, operation: RestoreState) -> None:
        request, specs = operation.request, operation.request.model.cache_specs
        self.weights.check_loaded(request.model)
        if operation.source_id is None:
            cache = RequestCache(specs)
        else:
            cache = self.states.pop(operation.source_id).cache
        for group in cache.groups:
            group.offset = operation.num_reused_tokens
            group.reserve_tokens(len(operation.token_ids) + 1)
        self.payload_store.load_entries(operation.keys, cache, operation.num_reused_tokens)
        self.states[request.id] = RequestState(request, operation.token_ids, cache)

    def _pool_rows(self, operation: PoolRows) -> None:
        request = operation.request
        self.weights.check_loaded(request.model)
        model = self.weights.modules[request.model.root_hash]
        if (outputs := self._poolers[request.id].compute_outputs(model, operation)) is not None:
            self.output.pooled[request.id] = outputs

    def _prepare_image(self, operation: EncodeImage | LoadImage) -> None:
        state = self.states[operation.request_id]
        tower, image = state.request.model.tower, state.images.spans[operation.index].image
        assert tower
        spec = tower.get_feature_spec(image.num_tokens)
        if isinstance(operation, LoadImage):
            features = self.payload_store.load_image(operation.key, spec)
        else:
            output = None
            if module := self.weights.modules.get(tower.root_hash):  # rank 0 alone has it
                output = state.images.encode_image(module, operation)
            if operation.end_block < tower.num_blocks:
                return
            zeros = mx.zeros(spec.features.shape, get_dtype(spec.features.dtype))
            features = broadcast_array(zeros if output is None else output)
        state.images.set_features(operation.index, operation.key, features)

    def _store_entry(self, key: CacheKey, request_id: int, start: int) -> None:
        images = self.states[request_id].images
        if key in images.indices_by_key:
            features = images.features[images.indices_by_key[key]]
            self.payload_store.payloads[key] = {ImageSpec(describe_array(features)): [features]}
        else:
            self.payload_store.store_entry(key, self._complete_cache(request_id), start)

    @contextlib.contextmanager
    def _isolate_errors(self, request_ids: list[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail_requests(request_ids, error)

    def fail_requests(self, request_ids: list[int], error: Exception) -> None:
        for request_id in request_ids:
            self.states.pop(request_id, None)
        if isinstance(error, LostEntriesError):  # they are admitted again
            self.output.lost_keys += error.keys
            self.output.failed_restores += request_ids
        else:
            log.error("The engine failed a request.", exc_info=error)
            self.output.errors |= dict.fromkeys(request_ids, summarize_error(error))


def _list_request_ids(step: ModelStep) -> list[int]:
    return [entry.scheduled.request_id for entry in step.entries]
