"""/v1/responses: the request, and stored responses."""

import asyncio
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse

from omlx_lite.api.protocols import fields
from omlx_lite.api.protocols.responses_input import (
    InputItem,
    convert_items,
    get_response_id,
    list_loaded_tools,
)
from omlx_lite.api.protocols.responses_tools import TOOL_SEARCH, ToolParam, ToolSet
from omlx_lite.api.protocols.responses_writer import EMPTY_RESPONSE, ResponsesWriter
from omlx_lite.api.protocols.tools import check_builtin_tools, resolve_deferred_tools
from omlx_lite.api.streaming import PendingResponse
from omlx_lite.api.validation import MessageList, RequestModel, ToolList, read_body, validate_fields
from omlx_lite.errors import RequestError
from omlx_lite.serving.chat_turn import ChatTurn
from omlx_lite.serving.context import ServingContext
from omlx_lite.storage.database import suppress_database_errors
from omlx_lite.storage.response_store import ResponseStore, StoredResponse
from omlx_lite.types import ChatRequest, Json, Message, ToolChoice

_ECHOED_FIELDS = {
    *("instructions", "previous_response_id", "max_output_tokens", "metadata"),
    *(
        "parallel_tool_calls",
        "top_logprobs",
        "safety_identifier",
        "prompt_cache_key",
        "max_tool_calls",
    ),
}


class _ToolChoice(RequestModel):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"  # of allowed_tools
    tools: ToolList["_ToolChoice"] = []

    def serialize_choice(self) -> Json:
        if self.type != "allowed_tools":
            return {"type": self.type, "name": self.name, "namespace": self.namespace}
        return {
            "type": self.type,
            "mode": self.mode,
            "tools": [t.serialize_choice() for t in self.tools],
        }


class _Format(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str = ""
    value: Json | None = Field(default=None, alias="schema")
    strict: bool = False


class _Text(RequestModel):
    format: _Format = _Format()


def _wrap_text_input(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Body(fields.ChatBody):
    input: Annotated[MessageList[InputItem], BeforeValidator(_wrap_text_input)]
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: fields.MaxTokens | None = None
    tools: ToolList[ToolParam] = []
    tool_choice: ToolChoice | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    include: list[str] = []
    top_logprobs: fields.TopLogprobs = 0
    metadata: Json = {}
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    max_tool_calls: Any = None  # limits hosted tools only
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools, list_loaded_tools(self.input))

    def to_chat_request(self) -> ChatRequest:
        fields.reject_fields(
            conversation=self.conversation,
            prompt=isinstance(self.prompt, dict),
            background=self.background,
        )
        choice, tool_set, text_format = self.tool_choice, self.tool_set, self.text.format
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        is_named = not isinstance(choice, str) and choice.type != "allowed_tools"
        allowed_names = None
        if not isinstance(choice, str):
            allowed_names = [
                tool_set.get_visible_name(t.namespace, t.name or t.type)
                for t in ([choice] if is_named else choice.tools)
            ]
            choice = "required" if is_named else choice.mode
        request = ChatRequest(
            [Message("system", self.instructions), *convert_items(self.input, tool_set)],
            self.to_options(
                self.max_output_tokens, (), self.top_logprobs if has_logprobs else None
            ),
            tools=tool_set.tools,
            tool_choice=choice,
            allowed_tool_names=allowed_names,
            allows_parallel_calls=self.parallel_tool_calls and not is_named,
            response_format=fields.create_response_format(
                text_format.type, text_format.value, text_format.description, "text.format"
            ),
            reasoning_effort=self.reasoning.effort,
            thinking_budget=self.get_thinking_budget(self.reasoning.max_tokens),
            template_kwargs=self.chat_template_kwargs,
            replay_call_id=self.reasoning.call_id,
        )
        check_builtin_tools(request, tool_set.builtin_types)
        declares_deferred = any(
            t.defer_loading or any(m.defer_loading for m in t.tools) for t in self.tools
        )
        return resolve_deferred_tools(
            request, TOOL_SEARCH in tool_set.identities or not declares_deferred
        )

    def serialize_settings(self, turn: ChatTurn) -> Json:
        """Return the fields that a response repeats, with the values that were used."""
        params, text_format = turn.engine_request.sampling_params, self.text.format
        choice = self.tool_choice
        format_fields = None if text_format.type == "json_schema" else {"type"}
        return {
            **self.model_dump(include=_ECHOED_FIELDS, exclude_unset=True),
            "tool_choice": choice if isinstance(choice, str) else choice.serialize_choice(),
            "store": turn.model.config.replay_reasoning if self.store is None else self.store,
            "tools": [tool.serialize_tool() for tool in self.tools],
            "text": {"format": text_format.model_dump(include=format_fields, by_alias=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
        }


async def create_response(
    context: ServingContext, request: Request, arrival_time: float
) -> PendingResponse:
    body, store = await read_body(request, _Body), context.response_store
    num_own_items = len(body.input)
    if body.previous_response_id or any(item.is_reference for item in body.input):
        body.input = await asyncio.to_thread(_load_input, store, body)
    (turn,) = await body.create_turns(context, "responses", arrival_time)
    settings = body.serialize_settings(turn)
    writer = ResponsesWriter(turn, settings, body.tool_set.identities)
    turn.response_id = writer.id

    def store_response() -> None:
        response, history = writer.create_body([turn.output]), turn.rendered.history
        items = [item.to_json() for item in body.input[-num_own_items:]] + response.pop("output")
        first_own_index = len(body.input) - num_own_items
        public_ids = [
            r.public_id
            for i, r in history.records.items()
            if history.messages[i].index >= first_own_index
        ]
        with suppress_database_errors("store the response"):
            store.add_response(
                StoredResponse(writer.id, body.previous_response_id, items, response),
                [*public_ids, writer.id],
            )

    return PendingResponse(
        [turn], writer, body.stream, store_response if settings["store"] else None
    )


async def get_response(context: ServingContext, request: Request) -> JSONResponse:
    response_id = request.path_params["response_id"]
    if not (stored := await asyncio.to_thread(context.response_store.get_response, response_id)):
        raise _create_not_found_error("Response", response_id, "response_id")
    output = [item for item in stored.items if get_response_id(item.get("id", "")) == response_id]
    identity = {"id": response_id, "previous_response_id": stored.previous_id}
    return JSONResponse(EMPTY_RESPONSE | identity | stored.body | {"output": output})


async def delete_response(context: ServingContext, request: Request) -> JSONResponse:
    response_id = request.path_params["response_id"]
    if not await asyncio.to_thread(context.response_store.delete_response, response_id):
        raise _create_not_found_error("Response", response_id, "response_id")
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


def _load_input(store: ResponseStore, body: _Body) -> list[InputItem]:
    """Return the items of the previous responses, then the request's, with references resolved."""
    if (responses := store.get_chain(body.previous_response_id)) is None:
        error = _create_not_found_error(
            "Previous response", body.previous_response_id or "", "previous_response_id"
        )
        error.code = "previous_response_not_found"
        raise error
    items = [validate_fields(item, InputItem) for response in responses for item in response.items]
    get_cached_response = cache(store.get_response)
    for item in body.input:
        if item.is_reference:
            response = get_cached_response(get_response_id(item.id))
            target = (
                next((i for i in response.items if i.get("id") == item.id), None)
                if response
                else None
            )
            if not (response and target):
                raise _create_not_found_error("Item", item.id, "input")
            responses.append(response)
            item = validate_fields(target, InputItem)
        items.append(item)
    store.extend_expiry(responses)
    return items


def _create_not_found_error(subject: str, public_id: str, param: str) -> RequestError:
    message = f"{subject} with id {public_id[:100]!r} not found: it expired, or `store` was false."
    return RequestError(message, status=404, param=param)
