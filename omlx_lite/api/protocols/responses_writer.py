"""POST /v1/responses: the output items and the event stream."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from omlx_lite.api.protocols.blocks import Block, BlockWriter
from omlx_lite.api.protocols.chunks import serialize_logprob
from omlx_lite.api.protocols.responses_tools import TOOL_SEARCH, ToolIdentity
from omlx_lite.api.protocols.tools import get_custom_input
from omlx_lite.api.serializers import serialize_cache_report
from omlx_lite.api.streaming import Frames
from omlx_lite.errors import RequestError
from omlx_lite.serving.generation import Generation, GenerationEvent, RequestOutput
from omlx_lite.types import Json, Logprob

# Every field that the Open Responses schema requires, with its default.
EMPTY_RESPONSE: Json = {
    **dict.fromkeys(["completed_at", "incomplete_details", "error", "usage", "instructions"]),
    **dict.fromkeys(["previous_response_id", "max_output_tokens", "max_tool_calls", "reasoning"]),
    **dict.fromkeys(["safety_identifier", "prompt_cache_key", "temperature", "top_p"]),
    **dict.fromkeys(["created_at", "presence_penalty", "frequency_penalty", "top_logprobs"], 0),
    "object": "response",
    "status": "completed",
    "model": "",
    "output": [],
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
    "store": True,
    "background": False,
    "service_tier": "default",
    "metadata": {},
}


class ResponsesWriter(BlockWriter):
    def __init__(self, turn: Generation, settings: Json, tools: Mapping[str, ToolIdentity]) -> None:
        """`tools` is keyed by the name that the model sees."""
        super().__init__()
        self.id = f"resp_{turn.record.id}"
        self._record, self._tokenizer = turn.record, turn.model.tokenizer
        self._settings, self._tools = settings, tools
        self._sequence_numbers = count()
        self._unsent_logprobs: list[Logprob] = []
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)  # by block index

    def write_start(self) -> Frames:
        return [
            self._create_event("created", response=self._serialize_response("in_progress")),
            *self.write_heartbeat(),
        ]

    def write_heartbeat(self) -> Frames:
        return [self._create_event("in_progress", response=self._serialize_response("in_progress"))]

    def write_event(self, choice: int, event: GenerationEvent) -> Frames:
        if isinstance(event, Logprob):
            self._unsent_logprobs.append(event)
        return super().write_event(choice, event)

    def start_block(self, block: Block) -> Frames:
        item = self._serialize_item(block) | {"status": "in_progress"}
        item |= {key: [] for key in ("summary", "content") if key in item}
        yield self._create_event("output_item.added", output_index=block.index, item=item)
        yield from self._write_parts(block, "added")

    def append_delta(self, block: Block, text: str) -> Frames:
        unsent, self._unsent_logprobs = self._unsent_logprobs, []
        if block.kind == "text":
            # Before a block's first delta, the earlier logprobs are of the think block's end.
            own = unsent if len(block.fragments) > 1 or not block.index else unsent[-1:]
            logprobs = [serialize_logprob(self._tokenizer, logprob) for logprob in own]
            self._logprobs[block.index] += logprobs
            yield self._create_item_event(
                block, "output_text.delta", content_index=0, delta=text, logprobs=logprobs
            )
        elif block.kind == "reasoning":  # clients differ in which of the two they show
            yield self._create_item_event(
                block, "reasoning_text.delta", content_index=0, delta=text
            )
            yield self._create_item_event(
                block, "reasoning_summary_text.delta", summary_index=0, delta=text
            )
        elif self._get_tool(block).type == "function":
            yield self._create_item_event(block, "function_call_arguments.delta", delta=text)

    def end_block(self, block: Block) -> Frames:
        text, item = block.text, self._serialize_item(block)
        if block.kind == "text":
            logprobs = self._logprobs[block.index]
            yield self._create_item_event(
                block, "output_text.done", content_index=0, text=text, logprobs=logprobs
            )
        elif block.kind == "reasoning":
            yield self._create_item_event(block, "reasoning_text.done", content_index=0, text=text)
            yield self._create_item_event(
                block, "reasoning_summary_text.done", summary_index=0, text=text
            )
        elif block.is_complete and item["type"] == "function_call":
            yield self._create_item_event(
                block, "function_call_arguments.done", name=item["name"], arguments=text
            )
        elif block.is_complete and item["type"] == "custom_tool_call":
            yield self._create_item_event(
                block, "custom_tool_call_input.delta", delta=item["input"]
            )
            yield self._create_item_event(block, "custom_tool_call_input.done", input=item["input"])
        yield from self._write_parts(block, "done")
        yield self._create_event("output_item.done", output_index=block.index, item=item)

    def write_error(self, error: RequestError) -> Frames:
        details = {"code": error.code or "server_error", "message": str(error)}
        return [
            self._create_event(
                "failed", response=self._serialize_response("failed") | {"error": details}
            )
        ]

    def write_end(self, outputs: list[RequestOutput]) -> Frames:
        body = self.create_body(outputs)
        return [self._create_event(body["status"], response=body)]

    def create_body(self, outputs: list[RequestOutput]) -> Json:
        record, is_truncated = self._record, outputs[0].finish_reason == "length"
        return self._serialize_response("incomplete" if is_truncated else "completed") | {
            "output": [self._serialize_item(block) for block in self.blocks if block.is_complete],
            "completed_at": None
            if is_truncated
            else int(record.arrival_time + record.total_seconds),
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "usage": {
                "input_tokens": record.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": record.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": record.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": record.num_reasoning_tokens},
                "total_tokens": record.num_prompt_tokens + record.num_output_tokens,
            },
            "cache_report": serialize_cache_report(record),
        }

    def _serialize_response(self, status: str) -> Json:
        identity = {
            "id": self.id,
            "created_at": int(self._record.arrival_time),
            "model": self._record.model,
        }
        return EMPTY_RESPONSE | self._settings | identity | {"status": status}

    def _get_tool(self, block: Block) -> ToolIdentity:
        return self._tools.get(block.name, ToolIdentity("function", None, block.name))

    def _get_item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._record.id}_{block.index}"

    def _serialize_item(self, block: Block) -> Json:
        item = {
            "id": self._get_item_id(block),
            "status": "completed" if block.is_complete else "incomplete",
        }
        text = block.text
        if block.kind == "reasoning":
            summary, content = (
                [{"type": kind, "text": text}] for kind in ("summary_text", "reasoning_text")
            )
            return item | {"type": "reasoning", "summary": summary, "content": content}
        if block.kind == "text":
            part = {
                "type": "output_text",
                "text": text,
                "annotations": [],
                "logprobs": list(self._logprobs[block.index]),
            }
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._get_tool(block)
        arguments = block.call_end.call.arguments if block.call_end else {}
        item |= {"call_id": block.call_id} | (
            {"namespace": tool.namespace} if tool.namespace else {}
        )
        if tool.type == TOOL_SEARCH:
            return item | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": arguments,
            }
        if tool.type == "custom":
            text = get_custom_input(arguments) if arguments else ""
            return item | {"type": "custom_tool_call", "name": tool.name, "input": text}
        return item | {"type": "function_call", "name": tool.name, "arguments": text}

    def _write_parts(self, block: Block, stage: str) -> Frames:
        item = self._serialize_item(block)
        for part in item.get("content", ()):
            yield self._create_item_event(
                block, f"content_part.{stage}", content_index=0, part=part
            )
        for part in item.get("summary", ()):
            yield self._create_item_event(
                block, f"reasoning_summary_part.{stage}", summary_index=0, part=part
            )

    def _create_item_event(self, block: Block, kind: str, **fields: object) -> Json:
        return self._create_event(
            kind, item_id=self._get_item_id(block), output_index=block.index, **fields
        )

    def _create_event(self, kind: str, **fields: object) -> Json:
        return {
            "type": f"response.{kind}",
            "sequence_number": next(self._sequence_numbers),
            **fields,
        }
