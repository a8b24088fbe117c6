"""Incremental scanning with sequential code: each generator yields when it needs more input."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Scan: TypeAlias = Generator[None, None, T]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"

# Bounded, so that the buffer, and with it the cost of each token, stays small.
SPACE = r"\s{0,64}"
_NON_SPACE = regex.compile(r"\s{0,64}\S|\s{65}")


class Scanner:
    """`regex` prefers a complete match to a partial one, so no pattern may end optionally."""

    def __init__(self) -> None:
        self.buffer = ""
        self.has_ended = False
        self.is_truncated = False  # the input ended at the token limit
        self._chunks: list[str] = []
        self._num_chars = 0

    @property
    def offset(self) -> int:
        return self._num_chars - len(self.buffer)

    def append_text(self, text: str) -> None:
        self.buffer += text
        self._chunks.append(text)
        self._num_chars += len(text)

    def get_text_since(self, start_offset: int) -> str:
        """Return the input from `start_offset` up to the current offset."""
        index, chunk_offset = len(self._chunks), self._num_chars
        while chunk_offset > start_offset:
            index -= 1
            chunk_offset -= len(self._chunks[index])
        text = "".join(self._chunks[index:])
        return text[start_offset - chunk_offset : self.offset - chunk_offset]

    def rewind_to(self, offset: int) -> None:
        self.buffer = self.get_text_since(offset) + self.buffer

    def scan_until(
        self, pattern: Pattern, sink: Callable[[str], object] = len
    ) -> Scan["Match | None"]:
        """Pass the text before the next match to `sink`, and consume the match. None at the end."""
        while True:
            match = pattern.search(self.buffer, partial=not self.has_ended)
            if text := self._consume_chars(match.start() if match else len(self.buffer)):
                sink(text)
            if match and not match.partial:
                self._consume_chars(len(match[0]))
                return match
            if self.has_ended:
                return None
            yield

    def peek_match(self, pattern: Pattern) -> Scan["Match | None"]:
        while (match := pattern.match(self.buffer, partial=not self.has_ended)) and match.partial:
            yield
        return match

    def accept_match(self, pattern: Pattern) -> Scan["Match | None"]:
        """Consume a match at the current offset, if there is one."""
        if match := (yield from self.peek_match(pattern)):
            self._consume_chars(len(match[0]))
        return match

    def is_at_turn_end(self) -> Scan[bool]:
        """Return whether only whitespace precedes an end that the model chose."""
        return not (yield from self.peek_match(_NON_SPACE)) and not self.is_truncated

    def _consume_chars(self, count: int) -> str:
        text, self.buffer = self.buffer[:count], self.buffer[count:]
        return text
