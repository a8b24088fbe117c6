"""POST /v1/completions. Its text is raw: no template, no escaping."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt
from starlette.requests import Request

from omlx_lite.api.protocols import fields
from omlx_lite.api.protocols.chunks import ChunkWriter
from omlx_lite.api.streaming import Frames, PendingResponse
from omlx_lite.api.validation import read_body
from omlx_lite.chat.deltas import TextDelta
from omlx_lite.engine.commands import PromptLogprobs
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.generation import Generation, GenerationEvent, RequestOutput
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.text_completion import create_text_completions
from omlx_lite.types import Json, Logprob

MAX_PROMPTS = 256
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


def wrap_single_prompt(prompt: Any) -> Any:
    is_token_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if isinstance(prompt, str) or is_token_list else prompt


class _Body(fields.GenerationBody):
    prompt: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True),
        BeforeValidator(wrap_single_prompt),
    ]
    max_tokens: fields.MaxTokensOrZero = 16
    stop: fields.StopStrings = []
    n: fields.NumChoices = 1
    echo: bool = False
    logprobs: fields.TopLogprobs | None = None
    suffix: str = ""
    stream_options: fields.StreamOptions = fields.StreamOptions()


async def create_completion(
    context: ServingContext, request: Request, arrival_time: float
) -> PendingResponse:
    body = await read_body(request, _Body)
    model = await context.models.get_model(body.model)
    options = body.to_options(body.max_tokens, body.stop, body.logprobs)
    has_prompt_logprobs = body.echo and body.logprobs is not None
    generations = await asyncio.to_thread(
        create_text_completions,
        context,
        model,
        body.prompt,
        body.suffix,
        options,
        body.n,
        has_prompt_logprobs,
        arrival_time,
    )
    return PendingResponse(generations, _CompletionWriter(generations, body), body.stream)


class _CompletionWriter(ChunkWriter):
    def __init__(self, generations: Sequence[Generation], body: _Body) -> None:
        super().__init__(generations, "cmpl", "text_completion", body.stream_options, body.n)
        self._body = body
        self._prompts = [generation.engine_request.prompt_token_ids for generation in generations]
        # An int is the first token of an echoed prompt, which has no logprob.
        self._unsent_logprobs: list[list[Logprob | int]] = [[] for _ in generations]
        self._text_offsets = [0] * len(generations)

    def write_start(self) -> Frames:
        return [
            self.create_chunk(i, text=self._get_echo(i))
            for i in range(len(self._prompts))
            if self._body.echo
        ]

    def write_heartbeat(self) -> Frames:
        return [self.create_chunk(0, text="")]

    def write_event(self, choice: int, event: GenerationEvent) -> Frames:
        match event:
            case RequestRecord() if self._body.echo:
                self._unsent_logprobs[choice].append(self._prompts[choice][0])
            case PromptLogprobs(logprobs):
                self._unsent_logprobs[choice] += logprobs
            case Logprob():
                self._unsent_logprobs[choice].append(event)
            case TextDelta(text) if self._body.stream:
                yield self.create_chunk(choice, text=text, logprobs=self._flush_logprobs(choice))
            case RequestOutput() if self._body.stream:
                yield self.create_chunk(
                    choice, event.finish_reason, text="", logprobs=self._flush_logprobs(choice)
                )

    def create_body(self, outputs: list[RequestOutput]) -> Json:
        choices = [
            {
                "index": index,
                "text": self._get_echo(index) + output.text,
                "logprobs": self._flush_logprobs(index),
                "finish_reason": output.finish_reason,
            }
            for index, output in enumerate(outputs)
        ]
        return self.envelope | {"choices": choices} | self.serialize_totals(outputs)

    def _get_echo(self, choice: int) -> str:
        return self.tokenizer.decode_tokens(self._prompts[choice]) if self._body.echo else ""

    def _flush_logprobs(self, choice: int) -> Json | None:
        if self._body.logprobs is None:
            return None
        logprobs, self._unsent_logprobs[choice] = self._unsent_logprobs[choice], []
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        decode_tokens = self.tokenizer.decode_tokens
        for logprob in logprobs:
            if isinstance(logprob, int):
                text, value, top = decode_tokens([logprob]), None, None
            else:
                text, value = decode_tokens([logprob.token_id]), logprob.value
                # Reversed, so that of two tokens with the same text the more likely one remains.
                top = {
                    decode_tokens([i]): top_value for i, top_value in reversed(logprob.top_logprobs)
                }
            for column, item in zip(
                columns.values(), (text, value, top, self._text_offsets[choice]), strict=True
            ):
                column.append(item)
            self._text_offsets[choice] += len(text)
        return columns
