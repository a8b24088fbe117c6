"""One budget for weights, running requests, scratch memory and the RAM cache."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.engine.request import Request
from omlx_lite.errors import SetupError
from omlx_lite.model_info import ModelInfo
from omlx_lite.model_sizes import MIN_CHUNK_TOKENS, get_max_scratch_bytes
from omlx_lite.units import format_size


class MemoryUser(Protocol):
    @property
    def model(self) -> ModelInfo: ...

    @property
    def num_tokens(self) -> int: ...

    def estimate_bytes(self) -> int: ...


class MemoryBudget:
    """The cache leaves `max_scratch_bytes` free. Requests may take all but what a chunk needs."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes, self.max_scratch_bytes = total_bytes, get_max_scratch_bytes(total_bytes)
        self.weight_bytes: dict[BlockHash, int] = {}  # of each loaded part of a model
        self.last_used_ns: dict[BlockHash, int] = {}

    def compute_max_model_len(self, model: ModelInfo) -> int:
        """Return the longest sequence that the model allows and that fits when it runs alone."""
        sizes = model.sizes
        if (num_tokens := sizes.count_fitting_tokens(self.total_bytes)) < MIN_CHUNK_TOKENS:
            required_bytes = sizes.weight_bytes + sizes.estimate_state_bytes(0)
            raise SetupError(
                f"The model in {model.files.directory} needs more than "
                f"{format_size(required_bytes)}, and scratch memory, but --memory is "
                f"{format_size(self.total_bytes)}. Raise --memory or choose a smaller model."
            )
        return min(model.max_position_embeddings, num_tokens)

    def clamp_chunk_sizes(
        self, requests: Sequence[Request], chunk_sizes: Sequence[int], free_bytes: int
    ) -> list[int]:
        """Shrink the chunks of one step to its scratch memory, at most `free_bytes`."""
        scratch_bytes, clamped_sizes = min(self.max_scratch_bytes, free_bytes), []
        for request, num_tokens in zip(requests, chunk_sizes, strict=True):
            sizes, num_keys = request.model.sizes, request.num_computed_tokens + num_tokens
            token_bytes = sizes.activation_bytes + sizes.score_bytes * num_keys
            token_bytes += 2 * sizes.logits_bytes * request.needs_prompt_logprobs
            max_tokens = (scratch_bytes - sizes.dequantized_bytes * num_keys) // max(token_bytes, 1)
            clamped_sizes.append(min(num_tokens, max(MIN_CHUNK_TOKENS, max_tokens)))
            scratch_bytes -= clamped_sizes[-1] * token_bytes
        return clamped_sizes

    def get_free_bytes(self, requests: Iterable[MemoryUser]) -> int:
        """Return what remains for scratch memory and the cache while `requests` run."""
        weight_bytes, state_bytes = dict(self.weight_bytes), 0
        for request in requests:
            weight_bytes |= request.model.weight_bytes_by_hash
            state_bytes += request.estimate_bytes()
        return self.total_bytes - state_bytes - sum(weight_bytes.values())

    def can_run(self, requests: Collection[MemoryUser]) -> bool:
        if (free_bytes := self.get_free_bytes(requests)) >= self.max_scratch_bytes:
            return True
        needs = (r.model.sizes.estimate_scratch_bytes(r.num_tokens) for r in requests)
        return free_bytes >= max(needs, default=0)

    def mark_used(self, model: ModelInfo, now_ns: int) -> None:
        """The other parts refer to the first, so they count as older and are unloaded first."""
        for index, root_hash in enumerate(model.weight_bytes_by_hash):
            self.last_used_ns[root_hash] = now_ns - index

    def find_unused_model(self, requests: Iterable[MemoryUser]) -> BlockHash | None:
        """Return the least recently used part of a model that none of `requests` needs."""
        used = {key for request in requests for key in request.model.weight_bytes_by_hash}
        return min(self.weight_bytes.keys() - used, key=self.last_used_ns.__getitem__, default=None)
