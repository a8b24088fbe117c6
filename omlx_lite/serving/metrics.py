"""One record for each request feeds the log, the totals and the list of recent requests."""

import logging
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields

from omlx_lite.errors import RequestError
from omlx_lite.types import CacheTier, DraftSource

MAX_RECENT_REQUESTS = 200
MAX_ERROR_CHARACTERS = 500

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheMiss:
    message_index: int
    cause: str
    num_lost_tokens: int
    description: str  # of the message, such as "3rd of 7 messages (user)"


@dataclass
class RequestRecord:
    """Holds no prompt and no output."""

    protocol: str
    model: str
    num_prompt_tokens: int
    arrival_time: float
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    num_cached_tokens: int = 0
    num_uncomputed_tokens: int = 0  # of the prompt, if the request ended before its prefill did
    num_output_tokens: int = 0
    num_reasoning_tokens: int = 0
    tier: CacheTier | None = None
    is_output_stored: bool = False
    miss: CacheMiss | None = None
    num_replayed_turns: int = 0
    num_restored_tokens: int = 0
    num_replay_misses: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_prediction_tokens: int = 0  # of the draft tokens, those from the request's `prediction`
    num_accepted_prediction_tokens: int = 0
    finish_reason: str = "cancelled"
    error_status: int | None = None
    error_message: str | None = None
    # Seconds since `arrival_time`.
    queue_seconds: float | None = None
    ttft_seconds: float | None = None
    total_seconds: float = 0

    @property
    def num_computed_tokens(self) -> int:
        """The prompt tokens that came from the cache or were prefilled."""
        return self.num_prompt_tokens - self.num_uncomputed_tokens

    @property
    def is_pooling(self) -> bool:
        return self.protocol in ("embeddings", "rerank")

    def set_error(self, error: RequestError, finish_reason: str = "error") -> None:
        self.finish_reason, self.error_status = finish_reason, error.status
        self.error_message = str(error)[:MAX_ERROR_CHARACTERS]

    def add_draft(self, source: DraftSource, num_drafted: int, num_accepted: int) -> None:
        self.num_draft_tokens += num_drafted
        self.num_accepted_tokens += num_accepted
        if source == "prediction":
            self.num_prediction_tokens += num_drafted
            self.num_accepted_prediction_tokens += num_accepted

    def get_elapsed_seconds(self) -> float:
        return time.time() - self.arrival_time

    def describe_storage(self) -> str:
        return "prompt + output" if self.is_output_stored else "prompt only"


@dataclass
class Totals:
    num_requests: int = 0
    num_replay_requests: int = 0
    num_cache_misses: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_replayed_turns: int = 0
    num_restored_tokens: int = 0
    num_replay_misses: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_prefilled_tokens: int = 0
    num_decoded_tokens: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


class Metrics:
    """Used from the event loop alone."""

    def __init__(self) -> None:
        self.active_records: dict[int, RequestRecord] = {}  # by engine request id
        self.recent_records: deque[RequestRecord] = deque(maxlen=MAX_RECENT_REQUESTS)
        self.totals_by_model: defaultdict[str, Totals] = defaultdict(Totals)
        self.observers: list[Callable[[RequestRecord], None]] = []

    def add_record(self, record: RequestRecord) -> None:
        record.total_seconds = record.get_elapsed_seconds()
        self.recent_records.append(record)
        self.totals_by_model[record.model] += _to_totals(record)
        for observer in self.observers:
            observer(record)
        log.info("%s", _format_log_line(record))

    def add_refusal(self, record: RequestRecord, error: RequestError) -> None:
        """List a request that never reached the engine. It counts in no total."""
        record.set_error(error, "refused")
        record.total_seconds = record.get_elapsed_seconds()
        record.num_uncomputed_tokens = record.num_prompt_tokens
        self.recent_records.append(record)
        for observer in self.observers:
            observer(record)

    def get_totals(self) -> Totals:
        return sum(self.totals_by_model.values(), Totals())


def _to_totals(record: RequestRecord) -> Totals:
    totals = Totals(1, bool(record.num_replayed_turns), bool(record.miss))
    if record.is_pooling:  # indexing would swamp the hit rate
        return totals
    for name in vars(totals).keys() & vars(record).keys():
        setattr(totals, name, getattr(record, name))
    totals.num_prompt_tokens = record.num_computed_tokens
    if record.ttft_seconds is not None and record.queue_seconds is not None:
        totals.num_prefilled_tokens = record.num_prompt_tokens - record.num_cached_tokens
        totals.num_decoded_tokens = record.num_output_tokens - 1
        totals.prefill_seconds = record.ttft_seconds - record.queue_seconds
        totals.decode_seconds = record.total_seconds - record.ttft_seconds
    return totals


def _format_log_line(record: RequestRecord) -> str:
    if record.is_pooling:
        summary = f"{record.num_prompt_tokens} tokens, {record.finish_reason}"
        return f"{record.protocol} {record.model}: {summary} after {record.total_seconds:.2f} s"
    num_stored = record.num_computed_tokens + record.num_output_tokens * record.is_output_stored
    line = (
        f"{record.protocol} {record.model}: {record.num_prompt_tokens} prompt tokens, "
        f"{record.num_cached_tokens} cached{f' ({record.tier})' if record.tier else ''}, "
        f"{record.num_output_tokens} output, {record.finish_reason} after "
        f"{record.total_seconds:.2f} s; stored {record.describe_storage()} ({num_stored} tokens)"
    )
    if record.num_draft_tokens:
        line += f"; drafts accepted: {record.num_accepted_tokens} of {record.num_draft_tokens}"
    if record.num_replayed_turns:
        line += f"; turns replayed: {record.num_replayed_turns}"
    if miss := record.miss:
        line += f"; lost {miss.num_lost_tokens} tokens at the {miss.description}: {miss.cause}"
    return line
