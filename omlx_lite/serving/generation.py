"""One engine request, from submission to finish: its tokens become output deltas."""

import asyncio
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from omlx_lite.chat.deltas import OutputDelta, ReasoningDelta, TextDelta, ToolCallEnd
from omlx_lite.chat.output_parser import OutputParser
from omlx_lite.engine.commands import (
    AddRequest,
    DraftResult,
    EngineEvent,
    Failed,
    FinishRequest,
    Paused,
    PromptLogprobs,
    Resumed,
    ResumeRequest,
    Started,
    Token,
)
from omlx_lite.engine.request import EngineRequest
from omlx_lite.engine.structured_output import StructuredOutput
from omlx_lite.errors import RequestError
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.types import Logprob


@dataclass
class RequestOutput:
    """A generation's events, collected."""

    record: RequestRecord
    deltas: list[OutputDelta] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] = "stop"
    stop_string: str | None = None

    @property
    def reasoning(self) -> str:
        return "".join(delta.text for delta in self.deltas if isinstance(delta, ReasoningDelta))

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas if isinstance(delta, TextDelta))

    @property
    def tool_calls(self) -> list[ToolCallEnd]:
        return [delta for delta in self.deltas if isinstance(delta, ToolCallEnd)]


# The record comes first, once the cache lookup is complete, and the output last.
GenerationEvent: TypeAlias = RequestRecord | PromptLogprobs | Logprob | OutputDelta | RequestOutput


class Generation:
    reports_eos_logprob = True  # evaluation harnesses expect an entry for each token

    def __init__(
        self,
        context: ServingContext,
        model: ServedModel,
        request: EngineRequest,
        parser: OutputParser,
        record: RequestRecord,
    ) -> None:
        self.context, self.model, self.engine_request = context, model, request
        self.parser, self.record, self.output = parser, record, RequestOutput(record)
        self.token_ids: list[int] = []
        self.grammar: StructuredOutput | None = None
        self._text_offsets = [0]  # the characters decoded from each prefix of `token_ids`
        self._detokenize = model.tokenizer.create_detokenizer()
        self._awaits_resume = False
        self._emit: Callable[[GenerationEvent], None] = lambda event: None

    @property
    def ends_in_eos(self) -> bool:
        return not self.model.tokenizer.eos_token_ids.isdisjoint(self.token_ids[-1:])

    async def run(self, emit: Callable[[GenerationEvent], None]) -> None:
        """Cancelling this stops the engine's work, and keeps what it has computed."""
        engine, metrics = self.context.engine, self.context.metrics
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[list[EngineEvent]]()
        request_id, command = self.engine_request.id, AddRequest(self.engine_request, self.grammar)
        engine.add_request(
            command, lambda events: loop.call_soon_threadsafe(queue.put_nowait, events)
        )
        metrics.active_records[request_id], self._emit = self.record, emit
        progress = None
        try:
            try:
                while all(map(self._handle_event, await queue.get())):
                    pass
                self._finish_output()
            finally:
                is_cancelled_in_prefill = (
                    self.record.finish_reason == "cancelled" and not self.token_ids
                )
                progress = self._query_progress() if is_cancelled_in_prefill else None
                self.record.is_output_stored = (
                    self.record.finish_reason != "error"
                    and not is_cancelled_in_prefill
                    and self.should_store_output()
                )
                num_tokens = (
                    sys.maxsize if self.parser.stop_offset is None else self.split_at_stop()[0]
                )
                engine.send_command(
                    FinishRequest(request_id, num_tokens * self.record.is_output_stored)
                )
            await self.finalize_turn()
        finally:
            del metrics.active_records[request_id]
            if progress:
                await asyncio.gather(asyncio.wrap_future(progress), return_exceptions=True)
            metrics.add_record(self.record)
        emit(self.output)

    def should_store_output(self) -> bool:
        return True

    def continue_generation(self, is_paused: bool) -> bool:
        """Called after each token and at each pause. Return False if the output is complete."""
        return not is_paused

    async def finalize_turn(self) -> None:
        """Runs before the client learns that the output is complete."""

    def resume_request(self, max_tokens: int) -> None:
        command = ResumeRequest(
            self.engine_request.id, list(self.token_ids), max_tokens, self.grammar
        )
        self.context.engine.send_command(command)
        self._awaits_resume = True

    def append_token(self, token: Token) -> None:
        self.token_ids.append(token.id)
        self.record.num_output_tokens = len(self.token_ids)
        if self.record.ttft_seconds is None:
            self.record.ttft_seconds = self.record.get_elapsed_seconds()
        if token.logprob and (self.reports_eos_logprob or not self.ends_in_eos):
            self.output.logprobs.append(token.logprob)
            self._emit(token.logprob)
        if not self.ends_in_eos:
            was_thinking, text = self.parser.is_thinking, self._detokenize(token.id)
            self._text_offsets.append(self._text_offsets[-1] + len(text))
            self._emit_deltas(self.parser.feed_text(text))
            self.record.num_reasoning_tokens += was_thinking or self.parser.is_thinking

    def split_at_stop(self) -> tuple[int, str]:
        """Return the number of whole tokens in the returned output, and the text after them."""
        if (stop_offset := self.parser.stop_offset) is None:
            return len(self._text_offsets) - 1, ""
        offset = self._text_offsets[bisect_right(self._text_offsets, stop_offset) - 1]
        num_tokens = bisect_left(self._text_offsets, offset)  # without part of a character
        return num_tokens, self.model.tokenizer.decode_tokens(self.token_ids[num_tokens:])[
            : stop_offset - offset
        ]

    def _query_progress(self) -> Future[None] | None:
        """Record how far the prefill got. Only the engine thread knows of the step in flight."""
        engine, record = self.context.engine, self.record
        record.num_uncomputed_tokens = record.num_prompt_tokens - record.num_cached_tokens

        def record_progress() -> None:
            if request := engine.core.scheduler.running.get(self.engine_request.id):
                num_tokens = min(request.num_computed_tokens, record.num_prompt_tokens)
                record.num_uncomputed_tokens = record.num_prompt_tokens - num_tokens
                record.num_cached_tokens = request.num_cached_tokens or 0

        return None if engine.stop_reason else engine.call_in_thread(record_progress)

    def _handle_event(self, event: EngineEvent) -> bool:
        """Return False when the output is complete."""
        match event:
            case Token() if not self._awaits_resume:
                self.append_token(event)
                return self.parser.stop_offset is None and self.continue_generation(is_paused=False)
            case Paused() if not self._awaits_resume:
                return self.continue_generation(is_paused=True)
            case DraftResult(source, num_drafted, num_accepted) if not self._awaits_resume:
                self.record.add_draft(source, num_drafted, num_accepted)
            case Resumed():
                self._awaits_resume = False
            case Started(num_cached_tokens, tier, time_ns):
                self.record.num_cached_tokens, self.record.tier = num_cached_tokens, tier
                self.record.queue_seconds = time_ns / 1e9 - self.record.arrival_time
                self._emit(self.record)
            case PromptLogprobs():
                self._emit(event)
            case Failed(message):
                record, status = self.record, 503 if self.context.engine.stop_reason else 500
                record.set_error(
                    error := RequestError(f"Generation failed: {message}.", status=status)
                )
                if not self.token_ids:
                    record.num_uncomputed_tokens = (
                        record.num_prompt_tokens - record.num_cached_tokens
                    )
                raise error
        return True

    def _finish_output(self) -> None:
        parser, output = self.parser, self.output
        self._emit_deltas(parser.finish_output(is_truncated=not self.ends_in_eos))
        output.stop_string = parser.stop_string
        if parser.stop_offset is None and not self.ends_in_eos:
            output.finish_reason = "length"
        elif output.tool_calls:
            output.finish_reason = "tool_calls"
        self.record.finish_reason = output.finish_reason

    def _emit_deltas(self, deltas: list[OutputDelta]) -> None:
        self.output.deltas += deltas
        for delta in deltas:
            self._emit(delta)
