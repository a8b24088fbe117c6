"""POST /v1/chat/completions: the request."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request

from omlx_lite.api.protocols import fields
from omlx_lite.api.protocols.chat_completions_writer import ChatCompletionWriter
from omlx_lite.api.protocols.content import (
    FILE_PLACEHOLDER,
    Content,
    ContentRenderer,
    get_part_type,
    to_parts,
)
from omlx_lite.api.protocols.tools import CUSTOM_INPUT, ToolName, create_custom_tool
from omlx_lite.api.streaming import PendingResponse
from omlx_lite.api.validation import MessageList, RequestModel, ToolList, read_body
from omlx_lite.chat.messages import parse_arguments
from omlx_lite.errors import RequestError
from omlx_lite.serving.context import ServingContext
from omlx_lite.types import ChatRequest, Json, Message, Role, Tool, ToolCall, ToolChoice


class _Function(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = {}  # of a custom tool


class _Tool(RequestModel):
    type: str = "function"
    function: _Function | None = None
    custom: _Function | None = None

    def to_tool(self) -> Tool:
        if function := self.function:
            return Tool(function.name, function.description, function.parameters, function.strict)
        if custom := self.custom:
            return create_custom_tool(custom.name, custom.description, custom.format)
        message = (
            f"tools: a tool of type {self.type[:60]!r} needs a `function` or a `custom` field."
        )
        raise RequestError(message, param="tools")


class _AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: ToolList[_Tool]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _Invocation(RequestModel):
    name: str = ""
    arguments: str | Json = ""
    input: str = ""  # of a custom tool


class _ToolCall(RequestModel):
    id: str = ""
    function: _Invocation | None = None
    custom: _Invocation | None = None

    def to_tool_call(self) -> ToolCall:
        if self.function:
            return ToolCall(self.id, self.function.name, parse_arguments(self.function.arguments))
        if self.custom:
            return ToolCall(self.id, self.custom.name, {CUSTOM_INPUT: self.custom.input})
        raise RequestError(
            "messages: a tool call needs a `function` or a `custom` field.", param="messages"
        )


class _Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ""
    name: str = ""
    refusal: str = ""
    audio: Any = None
    reasoning_content: str = ""
    reasoning: str | Json = ""
    tool_calls: ToolList[_ToolCall] = []
    function_call: _Invocation | None = None
    tool_call_id: str = ""

    def to_message(self, index: int) -> Message:
        renderer = ContentRenderer()
        if self.role in ("tool", "function"):
            return renderer.create_message(
                "tool", self.content, index, tool_call_id=self.tool_call_id, tool_name=self.name
            )
        if self.role != "assistant":
            role: Role = "user" if self.role == "user" else "system"
            return renderer.create_message(
                role, self.content, index, f"{self.name}: " if self.name else ""
            )
        parts: list[Any] = [
            *to_parts(self.content),
            self.refusal,
            FILE_PLACEHOLDER if self.audio else "",
        ]
        thinking = [part.get("thinking") for part in parts if get_part_type(part) == "thinking"]
        candidates = (
            self.reasoning_content,
            self.reasoning,
            renderer.render_text(list(filter(None, thinking))),
        )
        calls = (
            [*self.tool_calls, _ToolCall(function=self.function_call)]
            if self.function_call
            else self.tool_calls
        )
        return renderer.create_message(
            "assistant",
            [part for part in parts if get_part_type(part) != "thinking"],
            index,
            reasoning=next(
                (text for text in candidates if isinstance(text, str) and text.strip()), ""
            ),
            tool_calls=[call.to_tool_call() for call in calls],
        )


class _JsonSchema(RequestModel):
    value: Json | None = Field(default=None, alias="schema")
    description: str = ""


class _ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema = _JsonSchema()


class _TextPart(RequestModel):
    text: str


class _Prediction(RequestModel):
    type: Literal["content"] = "content"
    content: str | Annotated[list[_TextPart], Field(fail_fast=True)]

    def get_text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatCompletionBody(fields.ChatBody):
    messages: MessageList[_Message]
    tools: ToolList[_Tool] = []
    tool_choice: ToolChoice | _ToolChoice = "auto"
    functions: ToolList[_Function] = []
    function_call: Literal["auto", "none"] | _Function | None = None
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    max_tokens: fields.MaxTokens | None = None
    max_completion_tokens: fields.MaxTokens | None = None
    stop: fields.StopStrings = []
    n: fields.NumChoices = 1
    logprobs: bool = False
    top_logprobs: fields.TopLogprobs = 0
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    stream_options: fields.StreamOptions = fields.StreamOptions()
    prediction: _Prediction = _Prediction(content="")
    web_search_options: Json | None = None
    audio: Json | None = None

    @property
    def uses_legacy_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    def to_chat_request(self) -> ChatRequest:
        fields.reject_fields(
            web_search_options=self.web_search_options is not None, audio=self.audio
        )
        tool_choice, allowed_tool_names, is_named = self._resolve_tool_choice()
        top_logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        max_tokens = self.max_completion_tokens or self.max_tokens
        options = self.to_options(max_tokens, self.stop, top_logprobs)
        format_type, json_schema = self.response_format.type, self.response_format.json_schema
        return ChatRequest(
            [message.to_message(index) for index, message in enumerate(self.messages)],
            replace(options, prediction=self.prediction.get_text()),
            num_choices=self.n,
            tools=[
                tool.to_tool()
                for tool in (*self.tools, *(_Tool(function=f) for f in self.functions))
            ],
            tool_choice=tool_choice,
            allowed_tool_names=allowed_tool_names,
            allows_parallel_calls=self.parallel_tool_calls
            and not (is_named or self.uses_legacy_functions),
            response_format=fields.create_response_format(
                format_type, json_schema.value, json_schema.description, "response_format"
            ),
            enable_thinking=self.reasoning.enabled
            if self.enable_thinking is None
            else self.enable_thinking,
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            thinking_budget=self.get_thinking_budget(self.reasoning.max_tokens),
            template_kwargs=self.chat_template_kwargs,
            replay_call_id=self.reasoning.call_id,
            continues_final_message=self.continue_final_message,
        )

    def _resolve_tool_choice(self) -> tuple[ToolChoice, list[str] | None, bool]:
        """Return the mode, the allowed names, and whether one tool is named."""
        choice = self.function_call or self.tool_choice
        if isinstance(choice, str):
            return choice, None, False
        if isinstance(choice, _Function):
            return "required", [choice.name], True
        if allowed := choice.allowed_tools:
            return allowed.mode, [tool.to_tool().name for tool in allowed.tools], False
        return "required", [choice.to_tool().name], True


async def create_chat_completion(
    context: ServingContext, request: Request, arrival_time: float
) -> PendingResponse:
    body = await read_body(request, ChatCompletionBody)
    turns = await body.create_turns(context, "chat", arrival_time)
    custom_names = {tool.custom.name for tool in body.tools if tool.custom}
    writer = ChatCompletionWriter(
        turns, body.stream_options, custom_names, body.uses_legacy_functions
    )
    return PendingResponse(turns, writer, body.stream)
