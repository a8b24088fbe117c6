"""Scheduling embedding and reranking. They use no prefix cache, so they evict nothing from it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.engine.request import create_request_id
from omlx_lite.model_info import ModelInfo
from omlx_lite.types import PoolingMode

# A new chat waits for one batch, and a running one for one batch between two of its steps.
EXCLUSIVE_BATCH_SECONDS, SHARED_BATCH_SECONDS = 0.4, 0.1
MIN_BATCH_TOKENS, MAX_BATCH_TOKENS = 128, 8192
CHAT_TIME_RATIO = 1.5  # after a batch, running chats get this multiple of its duration
MIN_FILL = 0.8  # a row joins a batch only if it fills this much of the padded length


class PoolingRow(NamedTuple):
    token_ids: Sequence[int]
    second_segment_start: int | None = None  # of a pair, for an encoder with token types


@dataclass(frozen=True)
class PoolingRequest:
    model: ModelInfo
    rows: Sequence[PoolingRow]  # longest first, and without `prefix`
    mode: PoolingMode
    prefix: Sequence[int] = ()  # a causal model computes it once for all rows
    score_token_ids: Sequence[int] = ()  # the output is the first one's logit less the second's
    id: int = field(default_factory=create_request_id)


@dataclass(frozen=True)
class PoolRows:
    """The operation for one batch. Its rows continue the request's prefix, or its partial row."""

    request: PoolingRequest  # with this batch's rows alone
    stage: Literal["prefix", "partial", "complete"]  # only complete rows have an output


class PoolingProgress:
    def __init__(self, spec: PoolingRequest) -> None:
        self.spec, self.model, self.is_admitted = spec, spec.model, False
        self.num_tokens = len(spec.prefix) + len(spec.rows[0].token_ids)
        self.num_pending_tokens = len(spec.prefix) + sum(len(row.token_ids) for row in spec.rows)
        self._prefix, self._rows = spec.prefix, deque(spec.rows)

    def estimate_bytes(self) -> int:
        return self.model.sizes.estimate_state_bytes(self.num_tokens)

    def take_batch(self, max_tokens: int) -> PoolRows:
        rows, length = self._rows, len(self._rows[0].token_ids)
        if self._prefix:
            operation = self._create_operation([PoolingRow(self._prefix[:max_tokens])], "prefix")
            self._prefix = self._prefix[max_tokens:]
        elif length > max_tokens and self.model.cache_specs:  # an encoder's row is indivisible
            chunk, rest = rows[0].token_ids[:max_tokens], rows[0].token_ids[max_tokens:]
            operation, rows[0] = (
                self._create_operation([PoolingRow(chunk)], "partial"),
                PoolingRow(rest),
            )
        else:
            is_continued = rows[0] is not self.spec.rows[-len(rows)]
            batch, padded_length = [rows.popleft()], length + len(self.spec.prefix) // 8
            while rows and not is_continued and (len(batch) + 1) * padded_length <= max_tokens:
                if len(rows[0].token_ids) < MIN_FILL * length - 4:
                    break
                batch.append(rows.popleft())
            operation = self._create_operation(batch, "complete")
        self.num_pending_tokens -= sum(len(row.token_ids) for row in operation.request.rows)
        return operation

    def _create_operation(
        self, rows: list[PoolingRow], stage: Literal["prefix", "partial", "complete"]
    ) -> PoolRows:
        return PoolRows(replace(self.spec, rows=rows, prefix=()), stage)


class PoolingQueue:
    """Sizes batches by each model's measured speed, and shares the time with chats."""

    def __init__(self) -> None:
        self.requests: dict[int, PoolingProgress] = {}  # oldest first
        self._tokens_per_second: dict[BlockHash, float] = {}
        self._last_batch: tuple[BlockHash, int, int] | None = None  # model, tokens, start time
        self._next_shared_ns, self._is_oldest_due = 0, False

    @property
    def has_work(self) -> bool:
        return any(request.num_pending_tokens for request in self.requests.values())

    def list_admitted(self) -> list[PoolingProgress]:
        return [request for request in self.requests.values() if request.is_admitted]

    def suspend_requests(self) -> bool:
        """Give up their memory for a chat. Return whether any had some."""
        for request in (admitted := self.list_admitted()):
            request.is_admitted = False
        return bool(admitted)

    def list_candidates(self, now_ns: int, has_chats: bool) -> list[PoolingProgress]:
        """Call it in every step. The shortest request and the oldest take turns to be first."""
        if self._last_batch:
            (root_hash, num_tokens, start_ns), self._last_batch = self._last_batch, None
            self._next_shared_ns = now_ns + int(CHAT_TIME_RATIO * (now_ns - start_ns))
            if num_tokens >= MIN_BATCH_TOKENS / 2:  # a smaller batch shows only the fixed costs
                self._tokens_per_second[root_hash] = 1e9 * num_tokens / max(now_ns - start_ns, 1)
        requests = [request for request in self.requests.values() if request.num_pending_tokens]
        if has_chats and now_ns < self._next_shared_ns:
            return []
        return (
            requests
            if self._is_oldest_due
            else sorted(requests, key=lambda r: r.num_pending_tokens)
        )

    def take_batch(
        self, request: PoolingProgress, now_ns: int, has_chats: bool, scratch_bytes: int
    ) -> PoolRows:
        self._is_oldest_due = request is not next(iter(self.requests.values()))
        sizes, root_hash = request.model.sizes, request.model.root_hash
        seconds = SHARED_BATCH_SECONDS if has_chats else EXCLUSIVE_BATCH_SECONDS
        max_tokens = min(
            int(seconds * self._tokens_per_second.get(root_hash, 0)),
            scratch_bytes
            // max(sizes.activation_bytes + sizes.score_bytes * request.num_tokens, 1),
            MAX_BATCH_TOKENS,
        )
        operation = request.take_batch(max(max_tokens, MIN_BATCH_TOKENS))
        rows = operation.request.rows
        self._last_batch = root_hash, len(rows) * len(rows[0].token_ids), now_ns
        return operation
