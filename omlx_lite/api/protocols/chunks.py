"""What the responses of chat completions and completions have in common."""

from collections.abc import Sequence

from omlx_lite.api.errors import serialize_openai_error
from omlx_lite.api.protocols.fields import StreamOptions
from omlx_lite.api.serializers import serialize_cache_report, serialize_timings
from omlx_lite.api.streaming import Frames
from omlx_lite.chat.tokenizer import Tokenizer
from omlx_lite.errors import RequestError
from omlx_lite.serving.generation import Generation, RequestOutput
from omlx_lite.types import Json, Logprob


class ChunkWriter:
    def __init__(
        self,
        generations: Sequence[Generation],
        id_prefix: str,
        object_type: str,
        options: StreamOptions,
        num_choices: int,
    ) -> None:
        self._record, self._options, self._num_choices = generations[0].record, options, num_choices
        self._has_prediction = bool(generations[0].engine_request.predicted_token_ids)
        self.tokenizer = generations[0].model.tokenizer
        self.envelope = {
            "id": f"{id_prefix}-{self._record.id}",
            "object": object_type,
            "created": int(self._record.arrival_time),
            "model": self._record.model,
        }

    def create_chunk(self, choice: int, finish_reason: str | None = None, **fields: object) -> Json:
        chunk = self.envelope | {
            "choices": [{"index": choice, **fields, "finish_reason": finish_reason}]
        }
        # Each finishing chunk has the reports, so the last chunk does with or without usage.
        return chunk | self._serialize_reports() if finish_reason else chunk

    def write_error(self, error: RequestError) -> Frames:
        return [serialize_openai_error(error), "[DONE]"]

    def write_end(self, outputs: list[RequestOutput]) -> Frames:
        if self._options.include_usage:
            yield self.envelope | {"choices": []} | self.serialize_totals(outputs)
        yield "[DONE]"

    def serialize_totals(self, outputs: list[RequestOutput]) -> Json:
        records = [output.record for output in outputs]
        prompt_records = records[:: self._num_choices]  # the choices of one prompt share it
        num_prompt_tokens = sum(record.num_prompt_tokens for record in prompt_records)
        num_output_tokens = sum(record.num_output_tokens for record in records)
        details = {"reasoning_tokens": sum(record.num_reasoning_tokens for record in records)}
        if self._has_prediction:
            num_accepted = sum(record.num_accepted_prediction_tokens for record in records)
            num_rejected = sum(record.num_prediction_tokens for record in records) - num_accepted
            details["accepted_prediction_tokens"] = num_accepted
            details["rejected_prediction_tokens"] = num_rejected
        usage = {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(r.num_cached_tokens for r in prompt_records)
            },
            "completion_tokens_details": details,
        }
        return {"usage": usage, **self._serialize_reports()}

    def _serialize_reports(self) -> Json:
        return {
            "cache_report": serialize_cache_report(self._record),
            "timings": serialize_timings(self._record),
        }


def serialize_logprob(tokenizer: Tokenizer, logprob: Logprob) -> Json:
    def serialize_token(token_id: int, value: float) -> Json:
        data = tokenizer.get_token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": value, "bytes": list(data)}

    top_logprobs = [serialize_token(*pair) for pair in logprob.top_logprobs]
    return serialize_token(logprob.token_id, logprob.value) | {"top_logprobs": top_logprobs}
