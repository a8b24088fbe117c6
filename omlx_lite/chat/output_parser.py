"""Splitting model output into reasoning, text and tool calls, incrementally."""

import logging
from collections.abc import Sequence
from typing import Literal

import regex

from omlx_lite.chat.deltas import OutputDelta, ReasoningDelta, TextDelta, ToolCallEnd
from omlx_lite.chat.scanner import SPACE, Scan, Scanner
from omlx_lite.chat.tokenizer import CALL_END, CALL_START, THINK_END, THINK_START
from omlx_lite.chat.tool_call_parser import (
    FUNCTION_TAG,
    JSON_HEAD,
    ToolCallOptions,
    ToolCallParser,
)
from omlx_lite.types import PART_SEPARATOR

# Output starts inside a think block, where the model may open one, or in the answer.
InitialState = Literal["thinking", "undecided", "answer"]

_THINK_START, _THINK_END = regex.compile(SPACE + THINK_START), regex.compile(THINK_END)
_TAGGED_CALL = rf"{CALL_START}(?={SPACE}(?:{FUNCTION_TAG}|\{{))"
_UNTAGGED_CALL = rf"(?=<function=[^<>\n]{{1,256}}>?{SPACE}<(?:parameter|/function)|{JSON_HEAD})"
_THINK_END_OR_CALL = regex.compile(f"{THINK_END}|{_TAGGED_CALL}")
_THINK_END_OR_MORE_REASONING = regex.compile(rf"{THINK_END}|{CALL_END}(?={SPACE}[^\s<])")
_INDENTATION = regex.compile(r"[^\S\n]{0,64}(?=\S)")
_NO_TOOLS = ToolCallOptions()

log = logging.getLogger(__name__)


class OutputParser:
    """The result does not depend on how the output is divided into chunks."""

    def __init__(
        self,
        initial_state: InitialState,
        tools: ToolCallOptions = _NO_TOOLS,
        stop_strings: Sequence[str] = (),
    ) -> None:
        self.is_thinking = self.has_reasoning = initial_state == "thinking"
        self.stop_string: str | None = None
        # In characters. Set by a stop string, or by a second call where only one is allowed.
        self.stop_offset: int | None = None
        self.is_lossless = True  # the deltas hold all of the output before `stop_offset`
        self._tools, self._stop_strings = tools, stop_strings
        self._reasoning_whitespace: str | None = None  # trailing; None before the first word
        self._call_offset: int | None = None  # of calls inside a think block that is still open
        self._has_text = self._needs_separator = self._is_in_code = False
        self._deltas: list[OutputDelta] = []
        self._scanner = Scanner()
        self._scan = self._parse_output(initial_state)

    def feed_text(self, text: str) -> list[OutputDelta]:
        self._scanner.append_text(text)
        next(self._scan, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish_output(self, is_truncated: bool = False) -> list[OutputDelta]:
        """Flush buffered text. `is_truncated`: the token limit ended the output."""
        self._scanner.has_ended, self._scanner.is_truncated = True, is_truncated
        return self.feed_text("")

    def ends_in_tool_calls(self) -> bool:
        """Return whether the open think block ends in calls, which count if the turn ends here."""
        if self._call_offset is None:
            return False
        text = self._scanner.get_text_since(self._call_offset) + self._scanner.buffer
        return bool(self._parse_trailing_calls(text))

    def _parse_output(self, initial_state: InitialState) -> Scan[None]:
        if initial_state == "undecided" and (yield from self._scanner.accept_match(_THINK_START)):
            self.is_thinking = self.has_reasoning = True
        if self.is_thinking:
            if not (yield from self._parse_reasoning()):
                self.is_lossless = False
                return
            self.is_thinking = False
            yield from self._skip_blank_lines()
        yield from self._parse_answer()

    def _parse_reasoning(self) -> Scan[bool]:
        """Return whether the think block was closed."""
        scanner = self._scanner
        # A call inside a think block would escape the grammar, which starts after it.
        finds_calls = self._tools.schemas and not self._tools.is_constrained
        pattern = _THINK_END_OR_CALL if finds_calls else _THINK_END
        while marker := (yield from scanner.scan_until(pattern, self._emit_reasoning)):
            if marker[0] == CALL_START:
                self._call_offset = scanner.offset - len(CALL_START)
                marker = yield from scanner.scan_until(_THINK_END_OR_MORE_REASONING)
                text, self._call_offset = scanner.get_text_since(self._call_offset), None
                is_turn_end = not marker and not scanner.is_truncated
                if is_turn_end and (deltas := self._parse_trailing_calls(text)):
                    self._deltas += deltas
                    return False
                self._emit_reasoning(text.removesuffix(THINK_END))
            if marker and marker[0] == THINK_END:
                # A model that reasons about the tag quotes it in backticks.
                if scanner.get_text_since(max(scanner.offset - len(THINK_END) - 1, 0))[0] != "`":
                    return True
                self._emit_reasoning(THINK_END)
        return False

    def _parse_trailing_calls(self, text: str) -> list[OutputDelta]:
        parser = OutputParser("answer", self._tools)
        deltas = parser.feed_text(text) + parser.finish_output()
        is_complete = deltas and isinstance(deltas[-1], ToolCallEnd)
        return deltas if is_complete and not any(isinstance(d, TextDelta) for d in deltas) else []

    def _parse_answer(self) -> Scan[None]:
        scanner, has_call = self._scanner, False
        stop_strings = "|".join(
            map(regex.escape, sorted(filter(None, self._stop_strings), key=len))
        )
        # Stop strings come first, because the whitespace before a call may be one.
        alternatives = [f"(?P<stop>{stop_strings or '(?!)'})"]
        if self._tools.schemas:
            alternatives.append(f"{SPACE}(?:{_TAGGED_CALL}|{_UNTAGGED_CALL})")
        pattern = regex.compile("|".join(alternatives), cache_pattern=not stop_strings)
        while marker := (yield from scanner.scan_until(pattern, self._emit_text)):
            start_offset, has_opening_tag = scanner.offset - len(marker[0]), CALL_START in marker[0]
            self.stop_string = marker["stop"]
            if self.stop_string or (has_call and not self._tools.allows_parallel_calls):
                self.stop_offset = start_offset
                return
            parser = ToolCallParser(scanner, self._tools, lambda d: self._deltas.append(d))
            if not has_opening_tag and self._is_in_code:
                scanner.buffer = scanner.buffer[1:]  # a quoted example: skip past this match
            elif (yield from parser.parse_call(has_opening_tag)):
                has_call, self._needs_separator = True, self._has_text
                yield from self._skip_blank_lines()
                continue
            elif parser.has_streamed or (parser.is_call and scanner.is_truncated):
                self.is_lossless = False
                yield from scanner.scan_until(regex.compile(CALL_END))
                continue
            elif parser.is_call:
                log.warning("The model generated a malformed tool call; it is returned as text.")
            self._emit_text(scanner.get_text_since(start_offset))

    def _skip_blank_lines(self) -> Scan[None]:
        if indentation := (yield from self._scanner.scan_until(_INDENTATION)):
            self._scanner.rewind_to(self._scanner.offset - len(indentation[0]))

    def _emit_reasoning(self, text: str) -> None:
        whitespace, body = self._reasoning_whitespace, text.rstrip()
        if body:
            delta_text = body.lstrip() if whitespace is None else whitespace + body
            self._deltas.append(ReasoningDelta(delta_text))
            self._reasoning_whitespace = text[len(body) :]
        elif whitespace is not None:
            self._reasoning_whitespace = whitespace + text

    def _emit_text(self, text: str) -> None:
        self._deltas.append(TextDelta(PART_SEPARATOR + text if self._needs_separator else text))
        self._has_text, self._needs_separator = True, False
        self._is_in_code ^= text.count("`") % 2 == 1
