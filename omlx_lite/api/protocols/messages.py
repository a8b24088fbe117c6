"""POST /v1/messages and /v1/messages/count_tokens, Anthropic's protocol: the request."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse

from omlx_lite.api.protocols import fields
from omlx_lite.api.protocols.content import (
    ENCRYPTED_PLACEHOLDER,
    Content,
    ContentRenderer,
    get_part_type,
    to_parts,
)
from omlx_lite.api.protocols.messages_writer import MessageWriter
from omlx_lite.api.protocols.tools import (
    ToolName,
    check_builtin_tools,
    join_descriptions,
    resolve_deferred_tools,
)
from omlx_lite.api.streaming import PendingResponse
from omlx_lite.api.validation import MessageList, RequestModel, ToolList, read_body, validate_fields
from omlx_lite.errors import RequestError
from omlx_lite.json_codec import format_json
from omlx_lite.serving.context import ServingContext
from omlx_lite.types import ChatRequest, Json, Message, ResponseFormat, Tool, ToolCall

TOOL_ERROR_LABEL = "[tool error]\n"


class _ToolUse(RequestModel):
    id: str = ""
    name: str = ""
    input: Json = {}


class _ToolResult(RequestModel):
    tool_use_id: str = ""
    content: Any = ""
    is_error: bool = False


class _Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Content = ""

    def to_messages(self, index: int, renderer: ContentRenderer) -> Iterator[Message]:
        blocks = to_parts(self.content)
        if self.role == "assistant":
            yield _create_assistant_message(blocks, index, renderer)
            return
        for are_results, run in groupby(
            blocks, lambda block: get_part_type(block) == "tool_result"
        ):
            if not are_results:
                yield renderer.create_message(self.role, list(run), index)
                continue
            for result in (validate_fields(block, _ToolResult) for block in run):
                label = TOOL_ERROR_LABEL if result.is_error else ""
                yield renderer.create_message(
                    "tool", result.content, index, label, tool_call_id=result.tool_use_id
                )


def _create_assistant_message(blocks: list[Any], index: int, renderer: ContentRenderer) -> Message:
    reasoning, calls, others = [], [], []
    for block in blocks:
        match get_part_type(block):
            case "thinking":
                reasoning.append(block.get("thinking") or "")
            case "redacted_thinking":
                reasoning.append(ENCRYPTED_PLACEHOLDER)
            case "tool_use":
                tool_use = validate_fields(block, _ToolUse)
                calls.append(ToolCall(tool_use.id, tool_use.name, tool_use.input))
            case _:
                others.append(block)
    return renderer.create_message(
        "assistant", others, index, reasoning=renderer.render_text(reasoning), tool_calls=calls
    )


class _Tool(RequestModel):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Any] = []
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_builtin(self) -> bool:
        return self.input_schema is None and self.type != "custom"

    def to_tool(self) -> Tool:
        if not self.name:
            raise RequestError("tools: a tool needs a name.", param="tools")
        examples = [f"Example input: {format_json(example)}" for example in self.input_examples]
        return Tool(
            self.name,
            join_descriptions(self.description, *examples),
            self.input_schema,
            self.strict,
            self.defer_loading,
        )


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: fields.ThinkingBudget | None = None


class _OutputFormat(RequestModel):
    value: Json = Field(alias="schema")


class _OutputConfig(RequestModel):
    effort: str | None = None
    format: _OutputFormat | None = None


class _Body(fields.ChatBody):
    messages: MessageList[_Message]
    system: Content = ""
    max_tokens: fields.MaxTokensOrZero | None = None
    stop_sequences: fields.StopStrings = []
    tools: ToolList[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None
    mcp_servers: Any = None
    thread: Any = None

    def to_chat_request(self) -> ChatRequest:
        fields.reject_fields(mcp_servers=self.mcp_servers, thread=self.thread)
        choice = self.tool_choice
        thinking = self.thinking
        output_format = self.output_config.format or self.output_format
        tools = [tool.to_tool() for tool in self.tools if not tool.is_builtin]
        renderer = ContentRenderer({tool.name: tool for tool in tools})
        messages = [
            renderer.create_message("system", [block], 0) for block in to_parts(self.system)
        ]
        messages += [
            m for i, message in enumerate(self.messages) for m in message.to_messages(i, renderer)
        ]
        request = ChatRequest(
            messages,
            self.to_options(self.max_tokens, self.stop_sequences, None),
            tools=tools,
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tool_names=[choice.name] if choice.type == "tool" else None,
            allows_parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            response_format=ResponseFormat(output_format.value) if output_format else None,
            enable_thinking=thinking.type != "disabled"
            if thinking
            else bool(self.thinking_budget) or None,
            thinks_by_default=False,
            reasoning_effort=self.output_config.effort,
            thinking_budget=self.get_thinking_budget(thinking.budget_tokens if thinking else None),
            template_kwargs=self.chat_template_kwargs,
            replay_call_id=self.reasoning.call_id,
            continues_final_message=self.messages[-1].role == "assistant",
        )
        builtin_types = [tool.type for tool in self.tools if tool.is_builtin]
        check_builtin_tools(request, builtin_types)
        return resolve_deferred_tools(
            request, not any(kind.startswith("tool_search") for kind in builtin_types)
        )


async def create_message(
    context: ServingContext, request: Request, arrival_time: float
) -> PendingResponse:
    body = await read_body(request, _Body)
    turns = await body.create_turns(context, "messages", arrival_time)
    return PendingResponse(turns, MessageWriter(turns[0].record), body.stream)


async def count_tokens(context: ServingContext, request: Request) -> JSONResponse:
    body = await read_body(request, _Body)
    return JSONResponse({"input_tokens": len(await body.tokenize_prompt(context))})
