"""Converting the text of a tool-call argument to JSON."""

import ast
from typing import Any

from omlx_lite.chat.json_schema import get_value_types
from omlx_lite.json_codec import format_json, parse_json

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
MAX_PYTHON_LITERAL_CHARS = 2**18


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id.lower()])


def parse_literal(text: str) -> Any:
    """Parse JSON, or the Python literal that Qwen writes in its stead. Raises ValueError."""
    try:
        return parse_json(text)
    except ValueError:
        if len(text) > MAX_PYTHON_LITERAL_CHARS:
            raise
    try:
        tree = _JsonConstants().visit(ast.parse(text.strip(), mode="eval"))
        return parse_json(format_json(ast.literal_eval(tree)))
    except (SyntaxError, LookupError, TypeError, MemoryError, RecursionError):
        raise ValueError("neither JSON nor a Python literal") from None


def convert_argument(text: str, types: set[str]) -> str:
    """Return the JSON for a raw XML value. Text that has none of `types` stays a string."""
    literal = text.strip()
    # `(1, 2)` or `1 # note` is text unless the schema excludes strings and expects a container.
    is_container = literal.startswith(("[", "{", "(")) and bool(types & {"array", "object"})
    allows_python = "string" not in types and (is_container or literal.lower() in _CONSTANTS)
    try:
        value = parse_literal(literal) if allows_python else parse_json(literal)
    except ValueError:
        return format_json(text)
    is_allowed = not types or get_value_types(value) & types
    if isinstance(value, str) or not (is_allowed or (value is None and "string" not in types)):
        return format_json(text)
    return format_json(value) if allows_python else literal
