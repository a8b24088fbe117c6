"""The request fields that several protocols share."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from omlx_lite.api.validation import RequestModel
from omlx_lite.errors import RequestError
from omlx_lite.serving.chat_turn import ChatTurn, create_chat_turns
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.request_renderer import render_request
from omlx_lite.types import ChatRequest, GenerationOptions, Json, ResponseFormat, SamplingOptions

NO_LIMIT = -1


def _reject_zero(value: int) -> int:
    if not value:
        raise PydanticCustomError("zero", "Input should be at least 1, or -1 for no limit")
    return value


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


MaxTokensOrZero = Annotated[int, Field(ge=NO_LIMIT)]
MaxTokens = Annotated[MaxTokensOrZero, AfterValidator(_reject_zero)]
NumChoices = Annotated[int, Field(ge=1, le=16)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
ThinkingBudget = Annotated[int, Field(ge=0)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=1000)]],
    BeforeValidator(_wrap_string),
    Field(max_length=64),
]


class StreamOptions(RequestModel):
    include_usage: bool = False


class ReasoningOptions(RequestModel):
    effort: str | None = None
    enabled: bool | None = None
    summary: Any = None
    max_tokens: ThinkingBudget | None = None
    call_id: str | None = Field(default=None, alias="toolCallId")


class GenerationBody(RequestModel, SamplingOptions):
    model: str | None = None
    stream: bool = False
    seed: int | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=10_000)
    ] = {}

    def to_options(
        self, max_tokens: int | None, stop_strings: Sequence[str], top_logprobs: int | None
    ) -> GenerationOptions:
        sampling = SamplingOptions(**self.get_overrides())
        max_tokens = None if max_tokens == NO_LIMIT else max_tokens
        return GenerationOptions(
            sampling,
            max_tokens,
            stop_strings,
            self.seed,
            self.logit_bias,
            top_logprobs,
            self.stream,
            cache_salt=self.cache_salt,
        )


class ChatBody(GenerationBody):
    chat_template_kwargs: Json = {}
    thinking_budget: ThinkingBudget | None = None
    reasoning: ReasoningOptions = ReasoningOptions()

    def to_chat_request(self) -> ChatRequest:
        raise NotImplementedError

    def get_thinking_budget(self, protocol_budget: int | None) -> int | None:
        return protocol_budget if self.thinking_budget is None else self.thinking_budget

    async def create_turns(
        self, context: ServingContext, protocol: str, arrival_time: float
    ) -> list[ChatTurn]:
        model = await context.models.get_model(self.model)
        return await asyncio.to_thread(
            lambda: create_chat_turns(
                context, model, self.to_chat_request(), protocol, arrival_time
            )
        )

    async def tokenize_prompt(self, context: ServingContext) -> list[int]:
        model, store = await context.models.get_model(self.model), context.turn_store
        rendered = await asyncio.to_thread(
            lambda: render_request(model, self.to_chat_request(), store, only_counts=True)
        )
        token_ids = rendered.prompt.token_ids
        return model.info.replace_image_ids(token_ids, rendered.prompt.images)


def create_response_format(
    kind: str, schema: Json | None, description: str, param: str
) -> ResponseFormat | None:
    if kind == "json_schema" and schema is None:
        raise RequestError(f"{param}: the type json_schema requires a schema.", param=param)
    return {
        "json_schema": ResponseFormat(schema, description),
        "json_object": ResponseFormat(),
    }.get(kind)


def reject_fields(**values: object) -> None:
    """Refuse each field that is set: ignoring it would answer a different request."""
    for name, value in values.items():
        if value:
            raise RequestError(f"{name} is not supported by this server.", param=name)
