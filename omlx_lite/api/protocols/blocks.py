"""Messages and Responses both send their output as consecutive blocks."""

from dataclasses import dataclass, field
from typing import Literal

from omlx_lite.api.streaming import Frames
from omlx_lite.chat.deltas import (
    ArgumentsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallEnd,
    ToolCallStart,
)
from omlx_lite.serving.generation import GenerationEvent, RequestOutput
from omlx_lite.types import PART_SEPARATOR

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    call_end: ToolCallEnd | None = None

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    @property
    def is_complete(self) -> bool:
        return self.kind != "call" or self.call_end is not None


class BlockWriter:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open_block: Block | None = None

    def start_block(self, block: Block) -> Frames:
        raise NotImplementedError

    def append_delta(self, block: Block, text: str) -> Frames:
        raise NotImplementedError

    def end_block(self, block: Block) -> Frames:
        raise NotImplementedError

    def write_event(self, choice: int, event: GenerationEvent) -> Frames:
        match event:
            case ToolCallStart(call_id, name):
                yield from self._switch_block(Block(len(self.blocks), "call", call_id, name))
            case ReasoningDelta(text) | TextDelta(text) | ArgumentsDelta(text):
                kind: BlockKind = "text" if isinstance(event, TextDelta) else "reasoning"
                is_open = self._open_block and self._open_block.kind == kind
                if not (is_open or isinstance(event, ArgumentsDelta)):
                    text = (
                        text.removeprefix(PART_SEPARATOR) if self.blocks else text
                    )  # blocks need none
                    yield from self._switch_block(Block(len(self.blocks), kind))
                self.blocks[-1].fragments.append(text)
                yield from self.append_delta(self.blocks[-1], text)
            case ToolCallEnd():
                self.blocks[-1].call_end = event
                yield from self._switch_block(None)
            case RequestOutput():
                yield from self._switch_block(None)

    def _switch_block(self, block: Block | None) -> Frames:
        if self._open_block:
            yield from self.end_block(self._open_block)
        self._open_block = block
        if block:
            self.blocks.append(block)
            yield from self.start_block(block)
