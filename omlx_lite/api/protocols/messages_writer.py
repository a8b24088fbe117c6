"""POST /v1/messages: the response."""

from hashlib import sha256

from omlx_lite.api.errors import serialize_anthropic_error
from omlx_lite.api.protocols.blocks import Block, BlockWriter
from omlx_lite.api.serializers import serialize_cache_report
from omlx_lite.api.streaming import Frames
from omlx_lite.errors import RequestError
from omlx_lite.serving.generation import GenerationEvent, RequestOutput
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.types import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, record: RequestRecord) -> None:
        super().__init__()
        self._record = record

    def write_start(self) -> Frames:
        return []  # message_start has the usage, so it waits for the cache lookup

    def write_heartbeat(self) -> Frames:
        return [{"type": "ping"}]

    def write_event(self, choice: int, event: GenerationEvent) -> Frames:
        if not isinstance(event, RequestRecord):
            return super().write_event(choice, event)
        message: Json = self._serialize_message() | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        return [{"type": "message_start", "message": message}, *self.write_heartbeat()]

    def start_block(self, block: Block) -> Frames:
        content = _serialize_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def append_delta(self, block: Block, text: str) -> Frames:
        yield _create_delta(block, *_DELTA_FIELDS[block.kind], text)

    def end_block(self, block: Block) -> Frames:
        if block.kind == "reasoning":
            yield _create_delta(
                block, "signature_delta", "signature", _serialize_block(block)["signature"]
            )
        yield {"type": "content_block_stop", "index": block.index}

    def write_error(self, error: RequestError) -> Frames:
        return [serialize_anthropic_error(error)]

    def write_end(self, outputs: list[RequestOutput]) -> Frames:
        report = {"cache_report": serialize_cache_report(self._record)}
        usage = self._serialize_message()["usage"]
        yield {
            "type": "message_delta",
            "delta": _serialize_stop(outputs[0]),
            "usage": usage,
            **report,
        }
        yield {"type": "message_stop", **report}

    def create_body(self, outputs: list[RequestOutput]) -> Json:
        return {
            **self._serialize_message(),
            **_serialize_stop(outputs[0]),
            "content": [_serialize_block(block) for block in self.blocks if block.is_complete],
            "cache_report": serialize_cache_report(self._record),
        }

    def _serialize_message(self) -> Json:
        record = self._record
        usage = {
            "input_tokens": record.num_prompt_tokens - record.num_cached_tokens,
            "cache_read_input_tokens": record.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": record.num_output_tokens,
        }
        return {
            "id": f"msg_{record.id}",
            "type": "message",
            "role": "assistant",
            "model": record.model,
            "usage": usage,
        }


def _serialize_block(block: Block) -> Json:
    if block.kind == "call":
        arguments = block.call_end.call.arguments if block.call_end else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    # The signature is never checked, but clients drop a thinking block that has none.
    return {
        "type": "thinking",
        "thinking": block.text,
        "signature": sha256(block.text.encode()).hexdigest(),
    }


def _create_delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {
        "type": "content_block_delta",
        "index": block.index,
        "delta": {"type": kind, field: text},
    }


def _serialize_stop(output: RequestOutput) -> Json:
    if output.stop_string is not None and not output.tool_calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_string}
    return {"stop_reason": _STOP_REASONS[output.finish_reason], "stop_sequence": None}
