"""The commands that the engine accepts and the events that it emits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from omlx_lite.engine.pooling import PoolingRequest
from omlx_lite.engine.request import EngineRequest
from omlx_lite.engine.structured_output import StructuredOutput
from omlx_lite.types import CacheTier, DraftSource, Logprob


@dataclass(frozen=True)
class AddRequest:
    """The request holds its state until a FinishRequest, even after it has paused."""

    request: EngineRequest
    grammar: StructuredOutput | None = None


@dataclass(frozen=True)
class AddPoolingRequest:
    """It too ends with a FinishRequest."""

    request: PoolingRequest


@dataclass(frozen=True)
class ResumeRequest:
    """Continue as if the request had generated `output_token_ids`."""

    request_id: int
    output_token_ids: Sequence[int]
    max_tokens: int
    grammar: StructuredOutput | None = None  # replaces the earlier one


@dataclass(frozen=True)
class FinishRequest:
    request_id: int
    num_stored_tokens: int = 0  # of the output


Command: TypeAlias = AddRequest | AddPoolingRequest | ResumeRequest | FinishRequest


@dataclass(frozen=True)
class Started:
    num_cached_tokens: int
    tier: CacheTier | None
    time_ns: int  # of admission, which is one step before the event


@dataclass(frozen=True)
class PromptLogprobs:
    logprobs: list[Logprob]


@dataclass(frozen=True)
class Token:
    id: int
    logprob: Logprob | None = None


@dataclass(frozen=True)
class DraftResult:
    """Precedes the tokens of the step that verified the draft."""

    source: DraftSource
    num_drafted: int
    num_accepted: int


@dataclass(frozen=True)
class Paused:
    reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Resumed:
    """Acknowledges a ResumeRequest. Events between the two are stale."""


@dataclass(frozen=True)
class Pooled:
    outputs: Any  # a NumPy array of [rows, size], for the request's next rows


@dataclass(frozen=True)
class Failed:
    message: str


EngineEvent: TypeAlias = (
    Started | PromptLogprobs | DraftResult | Token | Paused | Resumed | Pooled | Failed
)
