"""A chat turn: a generation with a think block, a grammar, the store rule and a record."""

import asyncio
from dataclasses import replace

from llguidance import LLMatcher

from omlx_lite.chat.grammar import requires_grammar
from omlx_lite.chat.messages import is_empty_turn
from omlx_lite.chat.output_parser import OutputParser
from omlx_lite.chat.store_rule import should_store_output
from omlx_lite.chat.tokenizer import CALL_START, THINK_END, THINK_START
from omlx_lite.chat.tool_call_parser import ToolCallOptions
from omlx_lite.engine.commands import AddRequest, Token
from omlx_lite.engine.request import EngineRequest
from omlx_lite.engine.structured_output import StructuredOutput
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.generation import Generation
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.miss_analyzer import TurnFingerprint
from omlx_lite.serving.prefill_ahead import predict_next_prompts
from omlx_lite.serving.replay import record_turn
from omlx_lite.serving.request_renderer import RenderedRequest, render_request
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.storage.database import suppress_database_errors
from omlx_lite.storage.turn_store import TurnRecord
from omlx_lite.types import ChatRequest, Message


def create_chat_turns(
    context: ServingContext,
    model: ServedModel,
    request: ChatRequest,
    protocol: str,
    arrival_time: float,
) -> list["ChatTurn"]:
    """Return a turn for each choice. Blocks, and raises every error that the request can cause."""
    with model.explain_overflow():
        rendered = render_request(model, request, context.turn_store)
    prompt, history, matcher = rendered.prompt, rendered.history, None
    if requires_grammar(request):
        matcher = model.grammar_compiler.create_matcher(request, prompt.initial_state)
    records = [
        RequestRecord(protocol, model.name, len(prompt.token_ids), arrival_time)
        for _ in range(request.num_choices)
    ]
    records[0].num_replayed_turns = len(history.restored)
    records[0].num_replay_misses = history.num_misses
    records[0].num_restored_tokens = sum(r.num_reasoning_tokens for r in history.restored.values())
    return [ChatTurn(context, rendered, matcher, choice, r) for choice, r in enumerate(records)]


class ChatTurn(Generation):
    reports_eos_logprob = False

    def __init__(
        self,
        context: ServingContext,
        rendered: RenderedRequest,
        matcher: LLMatcher | None,
        choice: int,
        record: RequestRecord,
    ) -> None:
        model, request, prompt = rendered.scope.model, rendered.request, rendered.prompt
        self.rendered, self._matcher = rendered, matcher
        self.response_id = ""  # a further id to record the turn under
        self._max_tokens = model.clamp_max_tokens(
            len(prompt.token_ids), request.options.max_tokens, bool(prompt.images)
        )
        budget = (
            model.config.thinking_budget
            if request.thinking_budget is None
            else request.thinking_budget
        )
        if budget is None or prompt.initial_state == "answer":
            budget = self._max_tokens
        # A model that opens its own think block needs a token to do so.
        self._thinking_budget = min(
            max(budget, prompt.initial_state == "undecided"), self._max_tokens
        )
        self._was_thinking = prompt.initial_state == "thinking"
        schemas = {
            tool.name: tool.parameters or {}
            for tool in request.tools
            if request.tool_choice != "none"
        }
        tools = ToolCallOptions(
            schemas, request.allows_parallel_calls, request.options.is_streamed, bool(matcher)
        )
        parser = OutputParser(prompt.initial_state, tools, request.options.stop_strings)
        super().__init__(context, model, self._create_engine_request(choice), parser, record)
        self._update_grammar()

    def should_store_output(self) -> bool:
        kwargs = self.rendered.template_kwargs
        return should_store_output(
            has_reasoning=self.parser.has_reasoning,
            ends_in_tool_call=bool(self.output.tool_calls),
            cache_reasoning_output=self.model.config.cache_reasoning_output,
            preserve_thinking=kwargs.get("preserve_thinking"),
            retention=self.model.template.get_retention(kwargs),
        )

    def continue_generation(self, is_paused: bool) -> bool:
        """Closes a think block at its budget or at an EOS token, and switches the grammar."""
        if not is_paused and not (self._matcher and self.parser.is_thinking != self._was_thinking):
            return True
        if self.parser.is_thinking and (
            self.ends_in_eos or len(self.token_ids) >= self._thinking_budget
        ):
            self._close_think_block()
        if self.ends_in_eos or len(self.token_ids) >= self._max_tokens:
            return False
        if self.parser.is_thinking != self._was_thinking:
            self._update_grammar()
        self.resume_request(self._thinking_budget if self.parser.is_thinking else self._max_tokens)
        return True

    async def finalize_turn(self) -> None:
        request_fingerprint, turn_fingerprint = await asyncio.to_thread(self._store_turn)
        analyzer, record = self.context.miss_analyzers[self.model.name], self.record
        record.miss = analyzer.explain_miss(
            self.rendered, request_fingerprint, record.num_cached_tokens, record.arrival_time
        )
        analyzer.add_fingerprint(turn_fingerprint)

    def _create_engine_request(self, choice: int) -> EngineRequest:
        rendered, model = self.rendered, self.rendered.scope.model
        request = rendered.request
        prompt = rendered.prompt
        control_ids = model.tokenizer.control_token_ids
        params = model.create_sampling_params(request.options, choice, rendered.scope.is_thinking)
        if request.tool_choice == "none" and CALL_START in control_ids:
            params = replace(
                params, logit_bias={**params.logit_bias, control_ids[CALL_START]: -1e9}
            )
        # The engine pauses at a think tag, so that no token after it has the wrong grammar.
        think_ids = [
            control_ids[tag]
            for tag in (THINK_START, THINK_END)
            if self._matcher and tag in control_ids
        ]
        return EngineRequest(
            replace(model.info, uses_tower=True) if prompt.images else model.info,
            prompt.token_ids,
            images=prompt.images,
            max_tokens=self._thinking_budget,
            sampling_params=params,
            stop_token_ids=model.tokenizer.eos_token_ids.union(think_ids),
            snapshot_offsets=prompt.snapshot_offsets,
            fork_offsets=prompt.fork_offsets,
            num_draft_tokens=model.config.num_draft_tokens,
            predicted_token_ids=model.encode_prediction(request.options),
            may_stop_early=bool(request.options.stop_strings)
            or (bool(request.tools) and not request.allows_parallel_calls),
            is_multi_turn=any(message.role == "assistant" for message in rendered.messages),
            cache_salt=request.options.cache_salt,
        )

    def _update_grammar(self) -> None:
        self._was_thinking, self.grammar = self.parser.is_thinking, None
        if self._matcher and not self.parser.is_thinking:
            matcher, prompt = self._matcher.deep_copy(), self.rendered.prompt
            think_id = self.model.tokenizer.control_token_ids.get(THINK_START)
            if (
                self.parser.has_reasoning
                and prompt.initial_state == "undecided"
                and think_id is not None
            ):
                matcher.consume_token(think_id)
            self.grammar = StructuredOutput(matcher, len(prompt.token_ids) + len(self.token_ids))

    def _close_think_block(self) -> None:
        closing_ids = self.model.tokenizer.encode_text(f"\n{THINK_END}\n\n")
        if len(self.token_ids) + len(closing_ids) >= self._max_tokens:
            self._thinking_budget = self._max_tokens  # no answer would fit
        elif not (self.ends_in_eos and self.parser.ends_in_tool_calls()):
            del self.token_ids[len(self.token_ids) - self.ends_in_eos :]
            for token_id in closing_ids:
                self.append_token(Token(token_id))

    def _store_turn(self) -> tuple[TurnFingerprint, TurnFingerprint]:
        rendered = self.rendered
        turn = self._create_message()
        is_stored = self.record.is_output_stored
        if self.model.config.replay_reasoning and not is_empty_turn(turn):
            details = TurnRecord(
                num_reasoning_tokens=self.record.num_reasoning_tokens,
                format_digest=rendered.format_digest,
            )
            with suppress_database_errors("record the turn"):
                record_turn(
                    self.context.turn_store, rendered.history, rendered.scope, turn, details
                )
        for prompt in predict_next_prompts(rendered, turn, is_stored):
            if not (is_stored and prompt.token_ids == rendered.prompt.token_ids + self.token_ids):
                request = EngineRequest(
                    self.engine_request.model,
                    prompt.token_ids,
                    images=prompt.images,
                    is_multi_turn=self.engine_request.is_multi_turn,
                    is_prefill_ahead=True,
                    cache_salt=self.engine_request.cache_salt,
                )
                self.context.engine.send_command(AddRequest(request))
        fingerprint = TurnFingerprint.from_request(rendered)
        return fingerprint, fingerprint.with_output(turn, self.token_ids, is_stored)

    def _create_message(self) -> Message:
        prompt, prefill, output = self.rendered.prompt, self.rendered.assistant_prefill, self.output
        tool_calls = [end.call for end in output.tool_calls]
        message = Message(
            "assistant",
            prefill.text + output.text,
            prefill.reasoning + output.reasoning,
            tool_calls,
            response_id=self.response_id,
        )
        if not (self.parser.is_lossless and prompt.header):
            return message
        num_tokens, remaining_text = self.split_at_stop()
        token_ids = [*prompt.token_ids[prompt.header[0] :], *self.token_ids[:num_tokens]]
        return replace(
            message, token_ids=token_ids + self.model.tokenizer.encode_text(remaining_text)
        )
