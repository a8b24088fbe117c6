"""The data that the scheduler and the model runner exchange in each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from omlx_lite.cache.block_hash import BlockHash, CacheKey
from omlx_lite.cache.operations import CacheOperation
from omlx_lite.engine.commands import Token
from omlx_lite.engine.pooling import PoolRows
from omlx_lite.engine.request import EngineRequest
from omlx_lite.model_info import ModelInfo
from omlx_lite.speculation.step_costs import StepShape
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.types import DraftSource, Logprob, Task


@dataclass(frozen=True)
class LoadModel:
    """Load those of the model's parts that are not loaded."""

    model: ModelInfo


@dataclass(frozen=True)
class UnloadModel:
    """Unload one part of a model."""

    root_hash: BlockHash


@dataclass(frozen=True)
class ClearDisk:
    """Delete every file of the disk tier, whether it is indexed or not."""


@dataclass(frozen=True)
class RestoreState:
    """Create a request's state: `num_reused_tokens` of the state `source_id`, then `keys`."""

    request: EngineRequest
    token_ids: Sequence[int]
    keys: Sequence[CacheKey]
    source_id: int | None = None
    num_reused_tokens: int = 0


@dataclass(frozen=True)
class RollbackState:
    """Return a state to `offset`, and replace the request's output."""

    request_id: int
    offset: int
    output_token_ids: Sequence[int]


@dataclass(frozen=True)
class RetainState:
    """Keep a finished request's state, as the source of a later RestoreState."""

    request_id: int


@dataclass(frozen=True)
class FreeState:
    request_id: int


@dataclass(frozen=True)
class EncodeImage:
    """Run some blocks of the vision tower on the request's image at `index`."""

    request_id: int
    index: int
    key: CacheKey  # a StoreEntry with it may follow the last block
    start_block: int
    end_block: int


@dataclass(frozen=True)
class LoadImage:
    request_id: int
    index: int
    key: CacheKey


Operation: TypeAlias = (
    LoadModel
    | UnloadModel
    | ClearDisk
    | RestoreState
    | RollbackState
    | RetainState
    | FreeState
    | EncodeImage
    | LoadImage
    | PoolRows
    | CacheOperation
)


class ScheduledRequest(NamedTuple):
    """Prefill, decode and draft verification differ only in these numbers."""

    request_id: int
    start: int
    num_tokens: int  # without drafts
    is_sampled: bool
    checkpoint_offsets: Sequence[int] = ()  # the recurrent states to hold after this step
    has_prompt_logprobs: bool = False
    num_draft_tokens: int = 0
    draft_source: DraftSource | None = None
    draft_token_ids: Sequence[int] = ()  # unless the head drafts; padded to `num_draft_tokens`

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


class SchedulerOutput(NamedTuple):
    operations: list[Operation]
    scheduled: list[ScheduledRequest]
    shape: StepShape | None = None  # if the step only decodes


@dataclass
class ModelRunnerOutput:
    """Keyed by request id."""

    tokens: dict[int, list[Token]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    pooled: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    failed_restores: list[int] = field(default_factory=list)
    failed_models: list[BlockHash] = field(default_factory=list)
    lost_keys: list[CacheKey] = field(default_factory=list)


class ModelRunner(Protocol):
    load_progress: dict[BlockHash, tuple[int, int]]  # loaded and total bytes; for any thread
    load_errors: dict[BlockHash, str]

    def check_files(
        self, name: str | None, is_head: bool, files: ModelFiles, digest: bytes
    ) -> None:
        """Raise SetupError unless every rank has these files for the entry. None: the default."""

    def inspect_model(self, files: ModelFiles, digest: bytes, task: Task) -> ModelInfo:
        """Return a model's sizes without reading its weights."""

    def has_head_weights(self, files: ModelFiles) -> bool: ...

    def attach_head(self, model: ModelInfo, files: ModelFiles, digest: bytes) -> ModelInfo:
        """Return `model` with the MTP head in `files`."""

    def attach_tower(self, model: ModelInfo) -> ModelInfo:
        """Return `model` with the vision tower in its checkpoint, if there is one."""

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        """Run the operations, and start the forward pass without waiting for it."""

    def get_draft_token_ids(self, request_id: int) -> list[int]:
        """Wait for a request's draft in the step that was last started."""

    def sample_tokens(self, bitmasks: Mapping[int, bytes]) -> None:
        """Start sampling. Needs the previous step's `get_output`."""

    def get_output(self) -> ModelRunnerOutput:
        """Wait for the last `sample_tokens`, and return all that is new since the last call."""

    def get_active_bytes(self) -> int: ...

    def close(self) -> None: ...
