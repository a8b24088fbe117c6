"""POST /v1/chat/completions: the response."""

from collections.abc import Collection, Sequence

from omlx_lite.api.protocols.chunks import ChunkWriter, serialize_logprob
from omlx_lite.api.protocols.fields import StreamOptions
from omlx_lite.api.protocols.tools import get_custom_input
from omlx_lite.api.streaming import Frames
from omlx_lite.chat.deltas import (
    ArgumentsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallEnd,
    ToolCallStart,
)
from omlx_lite.serving.chat_turn import ChatTurn
from omlx_lite.serving.generation import GenerationEvent, RequestOutput
from omlx_lite.types import Json, Logprob


class ChatCompletionWriter(ChunkWriter):
    def __init__(
        self,
        turns: Sequence[ChatTurn],
        options: StreamOptions,
        custom_tool_names: Collection[str],
        uses_legacy_functions: bool,
    ) -> None:
        super().__init__(turns, "chatcmpl", "chat.completion.chunk", options, len(turns))
        self._generation_options = turns[0].rendered.request.options
        self._custom_tool_names = custom_tool_names
        self._uses_legacy_functions = uses_legacy_functions
        self._call_names: list[list[str]] = [[] for _ in turns]
        self._unsent_logprobs: list[list[Logprob]] = [[] for _ in turns]

    def write_start(self) -> Frames:
        return [
            self.create_chunk(i, delta={"role": "assistant"}) for i in range(len(self._call_names))
        ]

    def write_heartbeat(self) -> Frames:
        return [self.create_chunk(0, delta={})]

    def write_event(self, choice: int, event: GenerationEvent) -> Frames:
        if not self._generation_options.is_streamed:
            return []
        if isinstance(event, Logprob):
            self._unsent_logprobs[choice].append(event)
        finish_reason = self._get_finish_reason(event) if isinstance(event, RequestOutput) else None
        if not ((delta := self._create_delta(self._call_names[choice], event)) or finish_reason):
            return []
        logprobs, self._unsent_logprobs[choice] = self._unsent_logprobs[choice], []
        fields = {"logprobs": self._serialize_logprobs(logprobs)} if logprobs else {}
        return [self.create_chunk(choice, finish_reason, delta=delta, **fields)]

    def create_body(self, outputs: list[RequestOutput]) -> Json:
        choices = [
            {
                "index": index,
                "message": self._serialize_message(output),
                "logprobs": self._serialize_logprobs(output.logprobs),
                "finish_reason": self._get_finish_reason(output),
            }
            for index, output in enumerate(outputs)
        ]
        return (
            self.envelope
            | {"object": "chat.completion", "choices": choices}
            | self.serialize_totals(outputs)
        )

    def _create_delta(self, call_names: list[str], event: GenerationEvent) -> Json:
        match event:
            case ReasoningDelta(text):
                return {"reasoning_content": text}
            case TextDelta(text):
                return {"content": text}
            case ToolCallStart(call_id, name):
                call_names.append(name)
                call = self._serialize_call(call_id, name, "")
            case ArgumentsDelta(text) if call_names[-1] not in self._custom_tool_names:
                call = {"function": {"arguments": text}}
            case ToolCallEnd(tool_call) if tool_call.name in self._custom_tool_names:
                call = {"custom": {"input": get_custom_input(tool_call.arguments)}}
            case _:
                return {}
        return self._wrap_calls([{"index": len(call_names) - 1, **call}])

    def _serialize_message(self, output: RequestOutput) -> Json:
        calls = [
            self._serialize_call(
                end.call.id,
                end.call.name,
                get_custom_input(end.call.arguments)
                if end.call.name in self._custom_tool_names
                else end.arguments_json,
            )
            for end in output.tool_calls
        ]
        message = {"role": "assistant", "content": output.text or (None if calls else "")}
        reasoning = {"reasoning_content": output.reasoning} if output.reasoning else {}
        return message | reasoning | (self._wrap_calls(calls) if calls else {})

    def _serialize_call(self, call_id: str, name: str, text: str) -> Json:
        if name in self._custom_tool_names:
            return {"id": call_id, "type": "custom", "custom": {"name": name, "input": text}}
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}

    def _wrap_calls(self, calls: list[Json]) -> Json:
        return (
            {"function_call": calls[0]["function"]}
            if self._uses_legacy_functions
            else {"tool_calls": calls}
        )

    def _get_finish_reason(self, output: RequestOutput) -> str:
        is_legacy_call = self._uses_legacy_functions and output.finish_reason == "tool_calls"
        return "function_call" if is_legacy_call else output.finish_reason

    def _serialize_logprobs(self, logprobs: list[Logprob]) -> Json | None:
        if self._generation_options.top_logprobs is None:
            return None
        return {"content": [serialize_logprob(self.tokenizer, logprob) for logprob in logprobs]}
