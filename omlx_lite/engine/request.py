"""A request as the engine receives it, and as the scheduler tracks it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import count

from omlx_lite.cache.block_hash import BLOCK_SIZE, BlockHash, BlockHasher, CacheKey
from omlx_lite.engine.structured_output import StructuredOutput
from omlx_lite.images import ImageInput, ImageSpan
from omlx_lite.model_info import ModelInfo
from omlx_lite.speculation.proposer import Proposer
from omlx_lite.types import SamplingParams

create_request_id = count().__next__


@dataclass(frozen=True)
class EngineRequest:
    model: ModelInfo
    prompt_token_ids: Sequence[int]
    max_tokens: int = 0
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: Collection[int] = ()  # generation pauses after one
    snapshot_offsets: Collection[int] = ()
    fork_offsets: Collection[int] = ()  # the last snapshot up to each is never superseded
    num_draft_tokens: int | None = None  # None: adaptive
    predicted_token_ids: Sequence[int] = ()
    has_prompt_logprobs: bool = False
    may_stop_early: bool = False  # so its stored output may end before the generated one
    is_multi_turn: bool = False
    is_prefill_ahead: bool = False  # computed and stored while idle; emits no events
    cache_salt: str = ""
    images: Sequence[ImageSpan] = ()
    id: int = field(default_factory=create_request_id)

    def with_new_id(self) -> "EngineRequest":
        return replace(self, id=create_request_id())


class Request:
    """The runner's state covers the first `num_computed_tokens` of `token_ids`."""

    def __init__(self, spec: EngineRequest, grammar: StructuredOutput | None = None) -> None:
        self.spec, self.id, self.model, self.grammar = spec, spec.id, spec.model, grammar
        self.cache_root = spec.model.compute_cache_root(spec.cache_salt)
        self.num_prompt_tokens = len(spec.prompt_token_ids)
        self.max_total_tokens = self.num_prompt_tokens + spec.max_tokens
        self.num_computed_tokens = 0
        self.num_inflight_tokens = 0  # being sampled, so not yet in `token_ids`
        self.num_cached_tokens: int | None = None  # set when the request has started
        self.num_prompt_logprobs_sent = 0
        self.is_paused = False
        self.is_store_only = spec.is_prefill_ahead  # it is computed and stored, but not sampled
        self.snapshot_offsets = {min(o, self.num_prompt_tokens - 1) for o in spec.snapshot_offsets}
        self.transient_offsets: set[int] = set()  # snapshots that evict only stale entries
        self.unstored_offsets: list[int] = []  # snapshots that the last step passed
        self.checkpoint_offsets: list[int] = []  # recurrent states that the runner holds
        self.encoded_blocks: dict[int, int] = {}  # of the tower, by the index of each image
        self.min_rollback_offset = 0
        self.set_token_ids(list(spec.prompt_token_ids))

    def set_token_ids(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids
        self.hasher = BlockHasher(self.cache_root, token_ids)
        vars(self).pop("proposer", None)

    @cached_property
    def proposer(self) -> Proposer:
        """Created after the first token, because it copies the prompt."""
        spec = self.spec
        return Proposer(spec.prompt_token_ids, spec.predicted_token_ids, bool(self.model.head))

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_inflight_tokens

    @property
    def num_pending_tokens(self) -> int:
        """How many tokens remain to be computed before the next sample, pause or store."""
        is_at_limit = not self.is_store_only and self.num_tokens >= self.max_total_tokens
        return self.num_tokens - is_at_limit - self.num_computed_tokens

    @property
    def has_tokens_left(self) -> bool:
        return bool(self.num_inflight_tokens or self.num_pending_tokens)

    @property
    def has_output(self) -> bool:
        return self.num_tokens > self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        is_active = not (self.is_paused or self.is_store_only)
        return is_active and self.has_output and self.num_tokens - self.num_computed_tokens == 1

    @property
    def is_prefilling(self) -> bool:
        return not (self.is_paused or self.is_decoding) and self.num_pending_tokens > 0

    @property
    def needs_prompt_logprobs(self) -> bool:
        is_incomplete = self.num_prompt_logprobs_sent < self.num_prompt_tokens - 1
        return self.spec.has_prompt_logprobs and is_incomplete and not self.is_store_only

    def estimate_bytes(self) -> int:
        sizes = self.model.sizes
        checkpoint_bytes = 2 * sizes.snapshot_bytes * self.spec.may_stop_early
        num_bytes = sizes.estimate_state_bytes(self.num_tokens) + checkpoint_bytes
        if (spans := self.spec.images) and spans[-1].end > self.num_computed_tokens:
            assert self.model.tower
            num_bytes += self.model.tower.scratch_bytes * max(s.image.num_tokens for s in spans)
        return num_bytes

    def get_image_key(self, image: ImageInput) -> CacheKey:
        digest = BlockHash(sha256(self.cache_root + b"image" + image.digest).digest())
        return CacheKey(digest, self.cache_root, BLOCK_SIZE)

    def find_rollback_offset(self, max_offset: int) -> int | None:
        """Return the largest offset up to `max_offset` that the state can return to."""
        if not self.model.requires_snapshot or max_offset >= self.min_rollback_offset:
            return min(max_offset, self.num_computed_tokens)
        return max((o for o in self.checkpoint_offsets if o <= max_offset), default=None)
