"""The kinds of tool that are not plain functions: custom, hosted and built-in."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from omlx_lite.chat.json_schema import to_dict
from omlx_lite.errors import RequestError
from omlx_lite.json_codec import format_json
from omlx_lite.types import PART_SEPARATOR, ChatRequest, Json, Tool

ToolName = Annotated[str, Field(pattern=r"^[^<>\"\\\x00-\x1f]{1,256}$")]

CUSTOM_INPUT = "input"
# The client runs these, but only the vendor's models know their parameters.
_CLIENT_BUILTIN_TYPE = re.compile(
    r"bash|text_editor|computer|browser|memory|(local_)?shell|apply_patch"
)


def create_custom_tool(name: str, description: str | None, input_format: Json) -> Tool:
    """A tool that takes free text becomes a function with one string parameter."""
    grammar = to_dict(input_format.get("grammar")) or input_format
    parameter = {"type": "string"}
    if definition := grammar.get("definition"):
        parameter["description"] = (
            f"Text that matches this {grammar.get('syntax')} grammar:\n{definition}"
        )
    return Tool(
        name,
        description,
        {"type": "object", "properties": {CUSTOM_INPUT: parameter}, "required": [CUSTOM_INPUT]},
    )


def get_custom_input(arguments: Json) -> str:
    value = next(iter(arguments.values())) if len(arguments) == 1 else arguments
    return value if isinstance(value, str) else format_json(value)


def join_descriptions(*texts: str | None) -> str:
    return PART_SEPARATOR.join(filter(None, texts))


def check_builtin_tools(request: ChatRequest, builtin_types: Sequence[str]) -> None:
    """Hosted tools are left out of the prompt, unless the request depends on them."""
    if request.tool_choice == "none" or not builtin_types:
        return
    if kind := next(filter(_CLIENT_BUILTIN_TYPE.match, builtin_types), None):
        message = f"tools: the built-in tool {kind[:60]!r} has no schema. Define it as a function."
        raise RequestError(message, param="tools")
    if not request.callable_tools:
        kind = builtin_types[0][:60]
        message = f"tools: the request needs the hosted tool {kind!r}, which this server lacks."
        raise RequestError(message, param="tools")


def resolve_deferred_tools(request: ChatRequest, has_client_search: bool) -> ChatRequest:
    """Put a deferred tool into the system prompt if the model has no other way to see it."""
    forced_names = request.allowed_tool_names or () if request.tool_choice == "required" else ()
    can_defer = has_client_search and not all(tool.is_deferred for tool in request.tools)

    def is_visible_later(tool: Tool) -> bool:
        if tool.name not in forced_names:
            return can_defer
        return any(
            f'"name": {format_json(tool.name)}' in message.text for message in request.messages
        )

    tools = [
        replace(t, is_deferred=is_visible_later(t)) if t.is_deferred else t for t in request.tools
    ]
    return replace(request, tools=tools)
