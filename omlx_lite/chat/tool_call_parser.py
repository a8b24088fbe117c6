"""Parsing one tool call, in Qwen's XML or JSON syntax, with recovery from framing errors."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import regex

from omlx_lite.chat.arguments import convert_argument, parse_literal
from omlx_lite.chat.deltas import ArgumentsDelta, OutputDelta, ToolCallEnd, ToolCallStart
from omlx_lite.chat.json_schema import get_parameter_names, get_parameter_types
from omlx_lite.chat.scanner import SPACE, Scan, Scanner
from omlx_lite.json_codec import format_json, parse_json
from omlx_lite.types import Json, ToolCall

# A call is buffered up to this many characters, so a short malformed one is never streamed.
MAX_BUFFERED_CHARS = 160

FUNCTION_TAG = r"<?function(?:=| name=)"
JSON_HEAD = SPACE.join(
    [r"\{", '"name"', ":", r'"(?P<name>[^"\\]{1,256})"', ",", '"arguments"', ":", r"(?=\{)"]
)
_PARAMETER_TAG = r"<?parameter(?:=| name=)"
_FUNCTION, _PARAMETER = regex.compile(SPACE + FUNCTION_TAG), regex.compile(SPACE + _PARAMETER_TAG)
_NAME = regex.compile(r"[^<>\n]{1,256}(?=[<>\n])")
_TAG_END, _NEWLINE = regex.compile(">"), regex.compile(r"\r?\n")
_CLOSING_TAG = regex.compile(rf"{SPACE}</(parameter|function|tool_call)")
_VALUE_MARKER = regex.compile(r"\n?<(?:/parameter|/function|/tool_call>|parameter=)")
_AFTER_VALUE = regex.compile(rf">?{SPACE}(?:</parameter>{SPACE})?(?:{_PARAMETER_TAG}|</function)")
_NEXT_CALL = regex.compile(rf"{SPACE}(?:<tool_call>|<function=)")
_VALUE_END_OR_CALL = regex.compile(r"</parameter|</tool_call>|<function=([^<>\n]{1,256})[>\n]")
_JSON_HEAD, _OBJECT = regex.compile(SPACE + JSON_HEAD), regex.compile(rf"{SPACE}(?=\{{)")
_OUTSIDE_STRING = regex.compile(r'[{}"]')
_INSIDE_STRING = regex.compile(r'\\.|["\x00-\x1f]', regex.DOTALL)
_BRACE, _CALL_END = regex.compile(rf"{SPACE}\}}"), regex.compile(rf"{SPACE}</tool_call>")


@dataclass(frozen=True)
class ToolCallOptions:
    schemas: Mapping[str, Json] = field(default_factory=dict)  # by tool name
    allows_parallel_calls: bool = True
    is_streamed: bool = False
    is_constrained: bool = False  # a grammar enforces the framing


class ToolCallParser:
    def __init__(
        self, scanner: Scanner, options: ToolCallOptions, emit: Callable[[OutputDelta], None]
    ) -> None:
        self.is_call = False  # False: text that only resembles a call
        self.has_streamed = False
        self._scanner, self._options, self._emit = scanner, options, emit
        self._may_stream = options.is_streamed
        # A call id retrieves its reasoning, so it must be unpredictable.
        self._id, self._name = f"call_{secrets.token_hex(12)}", ""
        self._fragments: list[str] = []
        self._num_chars = 0

    def parse_call(self, has_opening_tag: bool) -> Scan[bool]:
        """Parse from after `<tool_call>`. Return whether a complete call was emitted."""
        self.is_call = has_opening_tag
        if (yield from self._scanner.accept_match(_FUNCTION)):
            is_complete = yield from self._parse_xml()
        else:
            is_complete = yield from self._parse_json(has_opening_tag)
        if not is_complete:
            return False
        arguments_json = "".join(self._fragments)
        try:
            arguments = parse_json(arguments_json)
        except ValueError:
            return False
        self._flush_fragments()
        self._emit(ToolCallEnd(ToolCall(self._id, self._name, arguments), arguments_json))
        yield from self._skip_closing_tags()
        return True

    def _parse_xml(self) -> Scan[bool]:
        schemas = self._options.schemas
        self._name = yield from self._parse_name(set(schemas))
        self.is_call |= self._name in schemas
        if not (self._name and self.is_call):
            return False
        schema, values = schemas.get(self._name, {}), dict[str, str]()
        declared_names = get_parameter_names(schema)
        while (yield from self._scanner.accept_match(_PARAMETER)):
            if not (name := (yield from self._parse_name(declared_names))):
                return False
            self._write_json(f"{', ' if values else '{'}{format_json(name)}: ")
            types = get_parameter_types(schema, name)
            unseen_names = declared_names - {name, *values}
            text = yield from self._parse_value(types, unseen_names)
            if text is None or values.setdefault(name, text) != text:
                return False
        if {"function", "tool_call"}.isdisjoint((yield from self._skip_closing_tags())):
            return False
        self._write_json("}" if values else "{}")
        return True

    def _parse_name(self, declared_names: set[str]) -> Scan[str]:
        """Parse `NAME>`. The `>` is optional after a declared name. Return "" on failure."""
        start_offset = self._scanner.offset
        if not (match := (yield from self._scanner.accept_match(_NAME))):
            return ""
        name, first_word = match[0].strip().strip("\"'"), match[0].partition(" ")[0]
        if name not in declared_names and first_word in declared_names:
            self._scanner.rewind_to(start_offset + len(first_word) + 1)
            return str(first_word)
        is_closed = yield from self._scanner.accept_match(_TAG_END)
        return name if name in declared_names or (is_closed and "=" not in name) else ""

    def _parse_value(self, types: set[str], unseen_names: set[str]) -> Scan[str | None]:
        """Write one value as JSON. Return its raw text, or None if its end is not certain."""
        scanner, chunks = self._scanner, list[str]()
        is_string, is_open, num_chars = types - {"null"} == {"string"}, False, 0

        def append_text(text: str) -> None:
            nonlocal is_open, num_chars
            chunks.append(text)
            num_chars += len(text)
            if is_open:
                self._write_json(format_json(text)[1:-1])
            elif is_string and num_chars > len("null"):
                is_open = True
                self._write_json(format_json("".join(chunks))[:-1])

        is_multiline = yield from scanner.accept_match(_NEWLINE)
        while marker := (yield from scanner.scan_until(_VALUE_MARKER, append_text)):
            end_offset = scanner.offset
            # The syntax has no escapes, so a tag ends the value only if valid framing follows.
            if marker[0].endswith("</parameter") and (yield from scanner.peek_match(_AFTER_VALUE)):
                yield from scanner.accept_match(_TAG_END)
                yield from self._skip_repeated_parameter_end()
                break
            if marker[0].endswith("="):
                is_aligned = marker[0].startswith("\n") or not is_multiline
                is_end = is_aligned and not self._options.is_constrained
                is_end = is_end and (yield from self._parse_name(unseen_names)) in unseen_names
            else:
                scanner.rewind_to(end_offset - len(marker[0]))
                is_end = yield from self._is_at_call_end()
            scanner.rewind_to(end_offset - len(marker[0]) if is_end else end_offset)
            if is_end and "</parameter" in "".join(chunks):
                return None  # two framing errors: the value may have ended at that tag
            if is_end:
                break
            append_text(marker[0])
        else:
            return None
        text = "".join(chunks)
        self._write_json('"' if is_open else convert_argument(text, types))
        return text

    def _is_at_call_end(self) -> Scan[bool]:
        """Return whether the closing tags at the offset end a call that omits one of them."""
        scanner, tags = self._scanner, (yield from self._skip_closing_tags())
        if tags == ["parameter"] or {"parameter", "function"} & set(tags[1:]):
            return False  # the value continues up to that later tag
        if (yield from scanner.is_at_turn_end()) or (yield from scanner.peek_match(_NEXT_CALL)):
            return True
        if "tool_call" not in tags:
            return False
        # Text follows. It belongs to the value if the value is closed after it.
        if marker := (yield from scanner.scan_until(_VALUE_END_OR_CALL)):
            return marker[1] in self._options.schemas
        return len(tags) > 1 and not scanner.is_truncated

    def _skip_repeated_parameter_end(self) -> Scan[None]:
        tag = yield from self._scanner.peek_match(_CLOSING_TAG)
        if tag and tag[1] == "parameter":
            yield from self._scanner.scan_until(_TAG_END)

    def _skip_closing_tags(self) -> Scan[list[str]]:
        names = []
        while tag := (yield from self._scanner.accept_match(_CLOSING_TAG)):
            names.append(tag[1])
            yield from self._scanner.accept_match(_TAG_END)
        return names

    def _parse_json(self, has_opening_tag: bool) -> Scan[bool]:
        scanner = self._scanner
        if not (head := (yield from scanner.accept_match(_JSON_HEAD))):
            return (yield from self._parse_unordered_json())
        self._name = head["name"]
        self._may_stream &= has_opening_tag
        if not (has_opening_tag or self._name in self._options.schemas):
            return False
        if not (yield from self._scan_object(self._write_json)):
            return False
        is_closed = False
        while (yield from scanner.accept_match(_BRACE)):
            is_closed = True
        if not (yield from scanner.peek_match(_CALL_END)) and not (
            has_opening_tag and (is_closed or (yield from scanner.is_at_turn_end()))
        ):
            return False
        # Written last, so that the stream of a malformed call is never valid JSON.
        if self.has_streamed:
            self._write_json("}")
            return True
        return self._replace_arguments("".join(self._fragments) + "}")

    def _parse_unordered_json(self) -> Scan[bool]:
        chunks: list[str] = []
        if not (yield from self._scanner.accept_match(_OBJECT)):
            return False
        if not (yield from self._scan_object(chunks.append)):
            return False
        try:
            call = parse_literal("".join(chunks) + "}")
        except ValueError:
            return False
        self._name = call.pop("name", None)
        # Some calls have their arguments beside the name.
        arguments = call.get("arguments", call.get("parameters", call)) or {}
        arguments_json = arguments if isinstance(arguments, str) else format_json(arguments)
        return isinstance(self._name, str) and self._replace_arguments(arguments_json)

    def _replace_arguments(self, text: str) -> bool:
        try:
            arguments = parse_literal(text)
        except ValueError:
            return False
        self._fragments = [format_json(arguments)]
        return isinstance(arguments, dict)

    def _scan_object(self, sink: Callable[[str], None]) -> Scan[bool]:
        """Pass an object's text to `sink`, without its last brace. Escapes control characters."""
        depth, pattern = 0, _OUTSIDE_STRING
        while marker := (yield from self._scanner.scan_until(pattern, sink)):
            depth += {"{": 1, "}": -1}.get(marker[0], 0)
            if not depth:
                return True
            sink(format_json(marker[0])[1:-1] if marker[0] < " " else marker[0])
            if marker[0] == '"':
                pattern = _OUTSIDE_STRING if pattern is _INSIDE_STRING else _INSIDE_STRING
        return False

    def _write_json(self, text: str) -> None:
        self._fragments.append(text)
        self._num_chars += len(text)
        if self.has_streamed:
            self._emit(ArgumentsDelta(text))
        elif self._may_stream and self._num_chars > MAX_BUFFERED_CHARS:
            self._flush_fragments()

    def _flush_fragments(self) -> None:
        if not self.has_streamed:
            self.has_streamed = True
            self._emit(ToolCallStart(self._id, self._name))
            self._emit(ArgumentsDelta("".join(self._fragments)))
