"""The input items of a Responses request."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from omlx_lite.api.protocols.content import ENCRYPTED_PLACEHOLDER, ContentRenderer
from omlx_lite.api.protocols.responses_tools import ToolParam, ToolSet
from omlx_lite.api.protocols.tools import CUSTOM_INPUT
from omlx_lite.api.validation import RequestModel, ToolList, validate_fields
from omlx_lite.chat.json_schema import to_dict
from omlx_lite.chat.messages import parse_arguments
from omlx_lite.errors import RequestError
from omlx_lite.types import PART_SEPARATOR, Json, Message, ToolCall

_OUTPUT_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_\d+")
# These change how the response is generated, so rendering them as text would not honor them.
_UNSUPPORTED_TYPES = {"configuration_update", "compaction_trigger"}
_ENVELOPE_KEYS = {"type", "id", "call_id", "execution"}


class InputItem(RequestModel, extra="allow"):
    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Any = None
    summary: Any = None
    output: Any = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""
    input: Any = ""
    tools: ToolList[Any] = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def to_json(self) -> Json:
        return self.model_dump(exclude_unset=True)


def get_response_id(item_id: str) -> str:
    """Return the response that generated an item, or "" if the id is not one of this server's."""
    return f"resp_{match[1]}" if (match := _OUTPUT_ITEM_ID.fullmatch(item_id)) else ""


def convert_items(items: Sequence[InputItem], tool_set: ToolSet) -> list[Message]:
    messages: list[Message] = []
    for index, item in enumerate(items):
        message = _convert_item(item, index, tool_set)
        previous = messages[-1] if messages else message
        # An assistant turn is a run of items, of which only the first can be reasoning.
        is_same_turn = messages and previous.role == message.role == "assistant"
        is_same_turn = is_same_turn and (
            item.type != "reasoning" or not (previous.text or previous.tool_calls)
        )
        if is_same_turn:
            messages[-1] = replace(
                previous,
                text=PART_SEPARATOR.join(filter(None, (previous.text, message.text))),
                reasoning=PART_SEPARATOR.join(
                    filter(None, (previous.reasoning, message.reasoning))
                ),
                tool_calls=[*previous.tool_calls, *message.tool_calls],
            )
        else:
            messages.append(message)
    return messages


def _convert_item(item: InputItem, index: int, tool_set: ToolSet) -> Message:
    renderer, kind = ContentRenderer(), item.type or "message"
    turn = Message("assistant", index=index, response_id=get_response_id(item.id))
    if kind in _UNSUPPORTED_TYPES:
        raise RequestError(f"input: items of type {kind} are not supported.", param="input")
    if kind == "message" and item.role == "assistant":
        return replace(turn, text=renderer.render_text(item.content))
    if kind == "message" and (item.type or item.role or item.content is not None):
        return renderer.create_message(
            "user" if item.role in ("user", None) else "system", item.content, index
        )
    fields = item.to_json()
    if kind == "reasoning":
        placeholder = ENCRYPTED_PLACEHOLDER if fields.get("encrypted_content") else ""
        return replace(
            turn,
            reasoning=renderer.render_text(item.content)
            or renderer.render_text(item.summary)
            or placeholder,
        )
    if kind in ("function_call_output", "custom_tool_call_output"):
        name = tool_set.get_visible_name(item.namespace, item.name)
        return renderer.create_message(
            "tool", item.output, index, tool_call_id=item.call_id, tool_name=name
        )
    if kind in ("function_call", "custom_tool_call") or (kind.endswith("_call") and item.call_id):
        return replace(turn, tool_calls=[_convert_call(item, tool_set)])
    if kind.endswith("_output"):
        payload = {key: value for key, value in fields.items() if key not in _ENVELOPE_KEYS}
        return renderer.create_message("tool", payload, index, tool_call_id=item.call_id or item.id)
    if kind.endswith("_call"):  # a hosted tool's call and result
        fields.pop("result" if kind == "image_generation_call" else "", None)
        return replace(turn, text=renderer.render_text(fields))
    return renderer.create_message(
        "system" if item.role in ("system", "developer") else "user", fields, index
    )


def _convert_call(item: InputItem, tool_set: ToolSet) -> ToolCall:
    name = tool_set.get_visible_name(item.namespace, item.name or item.type.removesuffix("_call"))
    if item.type == "custom_tool_call":
        return ToolCall(item.call_id, name, {CUSTOM_INPUT: item.input})
    if item.type in ("function_call", "tool_search_call"):
        return ToolCall(item.call_id, name, parse_arguments(item.arguments))
    fields = item.to_json()
    return ToolCall(
        item.call_id,
        name,
        {k: v for k, v in fields.items() if k not in {*_ENVELOPE_KEYS, "status"}},
    )


def list_loaded_tools(items: Sequence[InputItem]) -> list[ToolParam]:
    """Return the tools that `items` define."""
    items = [item for item in items if item.type in ("tool_search_output", "additional_tools")]
    return [validate_fields(to_dict(tool), ToolParam) for item in items for tool in item.tools]
