"""Parsing untrusted JSON: request bodies, tool-call arguments and model output."""

import json
import math
from collections.abc import Iterator
from typing import Any

import regex
from pydantic_core import from_json

MAX_DEPTH = 64
# Clients that truncate text by UTF-16 length leave half of a surrogate pair.
_LONE_SURROGATE = regex.compile(
    rb"(?i)\\(?:(?:\\|ud[89ab]..\\ud[c-f]..)(*SKIP)(*FAIL)|ud[89a-f][0-9a-f]{2})"
)


def parse_json(data: str | bytes | bytearray) -> Any:
    """Return a value that is safe to traverse recursively and to encode. Raises ValueError."""
    encoded = data.encode() if isinstance(data, str) else data
    try:
        # From bytes: as a str, a body with one emoji would take four bytes for each character.
        value = from_json(encoded)
    except ValueError:
        value = from_json(_LONE_SURROGATE.sub(rb"\\ufffd", encoded))
    if any(type(item) is float and not math.isfinite(item) for item in iterate_values(value)):
        raise ValueError("a number is not finite")
    return value


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def iterate_values(value: Any) -> Iterator[Any]:
    """Yield `value` and every value nested in it, breadth first."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        yield from level
        level = [
            child
            for parent in level
            if isinstance(parent, (dict, list))
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise ValueError(f"the nesting depth exceeds {MAX_DEPTH}")
