"""Tool definitions as chat templates take them."""

from typing import Any

from omlx_lite.types import Json, Tool

_KEY_ORDER = ["type", "description", "enum", "items", "properties", "required"]
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_LITERAL_KEYWORDS = {"const", "default", "enum", "examples"}


def format_tool_definition(tool: Tool) -> Json:
    """Schemas that differ only in keyword order give the same definition."""
    parameters = sort_keywords(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    function = {key: value for key, value in function.items() if value not in (None, "")}
    return {"type": "function", "function": function}


def sort_keywords(schema: Any) -> Any:
    if isinstance(schema, list):
        return [sort_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    ordered = {}
    for key in [*(key for key in _KEY_ORDER if key in schema), *sorted(schema.keys() - _KEY_ORDER)]:
        value = schema[key]
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            # Property order is kept, because the model generates arguments in it.
            ordered[key] = {name: sort_keywords(item) for name, item in value.items()}
        else:
            ordered[key] = value if key in _LITERAL_KEYWORDS else sort_keywords(value)
    return ordered
