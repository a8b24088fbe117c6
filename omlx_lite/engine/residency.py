"""Which weights are loaded, and how much memory that leaves for the cache."""

from collections.abc import Collection

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.engine.cache_policy import CachePolicy
from omlx_lite.engine.memory_budget import MemoryBudget, MemoryUser
from omlx_lite.engine.step import LoadModel, Operation, UnloadModel
from omlx_lite.model_info import ModelInfo


class Residency:
    def __init__(
        self, memory: MemoryBudget, policy: CachePolicy, operations: list[Operation]
    ) -> None:
        """Its methods append to `operations`, which are those of the next step."""
        self._memory, self._policy, self._operations = memory, policy, operations

    def reserve_memory(self, requests: Collection[MemoryUser]) -> bool:
        """Unload models and evict cache entries until `requests` fit. Return whether they do."""
        memory = self._memory
        while (cache_bytes := memory.get_free_bytes(requests) - memory.max_scratch_bytes) < 0:
            if (root_hash := memory.find_unused_model(requests)) is None:
                if not memory.can_run(requests):
                    return False
                break
            self._unload_part(root_hash)
        self._operations += self._policy.shrink_to(cache_bytes)
        return True

    def is_loaded(self, model: ModelInfo) -> bool:
        return model.weight_bytes_by_hash.keys() <= self._memory.weight_bytes.keys()

    def load_model(self, model: ModelInfo, now_ns: int) -> None:
        if not self.is_loaded(model):
            self._operations.append(LoadModel(model))
        self._memory.weight_bytes |= model.weight_bytes_by_hash
        self._memory.mark_used(model, now_ns)

    def unload_parts(self, root_hashes: Collection[BlockHash]) -> None:
        """After the last model, the RAM cache too is freed, if the disk tier can take it."""
        for root_hash in self._memory.weight_bytes.keys() & root_hashes:
            self._unload_part(root_hash)
        if self._policy.cache.disk_capacity and not self._memory.weight_bytes:
            self._operations += self._policy.cache.shrink_ram(0)

    def _unload_part(self, root_hash: BlockHash) -> None:
        del self._memory.weight_bytes[root_hash]
        self._operations += [*self._policy.free_retained_state(), UnloadModel(root_hash)]
