"""Value types that cross package boundaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from omlx_lite.images import ImageFile

Json: TypeAlias = dict[str, Any]
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
CacheTier: TypeAlias = Literal["ram", "disk"]
DraftSource: TypeAlias = Literal["head", "lookup", "prediction", "grammar"]
Task: TypeAlias = Literal["generate", "embedding", "rerank"]
PoolingMode: TypeAlias = Literal["cls", "mean", "max", "last"]
ToolChoice: TypeAlias = Literal["auto", "none", "required"]

# Between the text parts of one message, and between answer text before and after a tool call.
PART_SEPARATOR = "\n\n"


class SamplingOptions(BaseModel, allow_inf_nan=False):
    """The sampling keys of a request, models.yaml or generation_config.json. None is unset."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    def get_overrides(self) -> Json:
        return self.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True)


@dataclass(frozen=True)
class SamplingParams:
    """Resolved sampling parameters. The defaults decode greedily."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None: compute no logprobs


@dataclass(frozen=True)
class GenerationOptions:
    """The generation fields of a request, before the model's defaults apply."""

    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    max_tokens: int | None = None
    stop_strings: Sequence[str] = ()
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    is_streamed: bool = False
    prediction: str = ""  # text that much of the output is expected to repeat
    cache_salt: str = ""  # requests share cached state and recorded turns only under equal salts


@dataclass(frozen=True)
class Logprob:
    token_id: int
    value: float
    top_logprobs: list[tuple[int, float]]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None
    is_strict: bool = False
    is_deferred: bool = False  # callable, but defined in a message and not in the system prompt


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    index: int = 0  # in the request body
    parts: Sequence[str] = ()  # replay hashes these without separators, if there are any
    note: str = ""  # the server's instruction to the model, rendered after this message
    has_media: bool = False  # `text` has a placeholder for an image or a file
    images: Sequence[ImageFile] = ()  # `text` has their markers
    tool_call_id: str = ""  # of a tool result
    tool_name: str = ""  # of a tool result
    response_id: str = ""  # the Response that an assistant turn came from
    token_ids: Sequence[int] = ()  # an assistant turn as this model generated it, if recorded


@dataclass(frozen=True)
class ResponseFormat:
    schema: Json | None = None  # None: any JSON object
    description: str = ""


@dataclass(frozen=True)
class ChatRequest:
    """What every chat protocol translates to."""

    messages: Sequence[Message]
    options: GenerationOptions = field(default_factory=GenerationOptions)
    num_choices: int = 1
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    allowed_tool_names: Sequence[str] | None = None  # None: all of `tools`
    allows_parallel_calls: bool = True
    response_format: ResponseFormat | None = None
    enable_thinking: bool | None = None
    thinks_by_default: bool = True  # False: only `enable_thinking` or models.yaml turns it on
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    template_kwargs: Json = field(default_factory=dict)
    replay_call_id: str | None = None
    continues_final_message: bool = False

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        names = self.allowed_tool_names
        return [tool for tool in self.tools if names is None or tool.name in names]
