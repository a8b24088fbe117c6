"""The increments in which parsed model output arrives."""

from dataclasses import dataclass
from typing import TypeAlias

from omlx_lite.types import ToolCall


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """Concatenated, the deltas of one call are the JSON text of its arguments."""

    text: str


@dataclass(frozen=True)
class ToolCallEnd:
    """Emitted only for a complete, valid call."""

    call: ToolCall
    arguments_json: str


OutputDelta: TypeAlias = ReasoningDelta | TextDelta | ToolCallStart | ArgumentsDelta | ToolCallEnd
