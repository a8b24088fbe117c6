"""The public JSON names of the server's own data. Renaming a field elsewhere changes none."""

from datetime import UTC, datetime

from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import RequestRecord, Totals
from omlx_lite.serving.model_registry import ModelStatus
from omlx_lite.storage.turn_store import TurnRecord
from omlx_lite.types import Json


def serialize_cache_report(record: RequestRecord) -> Json:
    miss = record.miss
    return {
        "stored": record.describe_storage(),
        "miss": miss
        and {
            "message": miss.message_index,
            "description": miss.description,
            "cause": miss.cause,
            "lost_tokens": miss.num_lost_tokens,
        },
        "tier": record.tier,
        "replayed": record.num_replayed_turns,
    }


def serialize_counts(counts: RequestRecord | Totals) -> dict[str, int]:
    return {
        "prompt_tokens": counts.num_prompt_tokens,
        "cached_tokens": counts.num_cached_tokens,
        "output_tokens": counts.num_output_tokens,
        "reasoning_tokens": counts.num_reasoning_tokens,
        "replayed": counts.num_replayed_turns,
        "restored_tokens": counts.num_restored_tokens,
        "replay_misses": counts.num_replay_misses,
        "draft_tokens": counts.num_draft_tokens,
        "accepted_draft_tokens": counts.num_accepted_tokens,
    }


def serialize_timings(record: RequestRecord) -> Json:
    """llama.cpp's names. The first token ends `prompt_ms` and starts `predicted_ms`."""
    end_seconds = record.total_seconds or record.get_elapsed_seconds()
    ttft_seconds = end_seconds if record.ttft_seconds is None else record.ttft_seconds
    decode_seconds, num_decoded = end_seconds - ttft_seconds, max(record.num_output_tokens - 1, 0)
    return {
        "prompt_n": record.num_prompt_tokens - record.num_cached_tokens,
        "cache_n": record.num_cached_tokens,
        "prompt_ms": 1000 * (ttft_seconds - (record.queue_seconds or 0)),
        "predicted_n": record.num_output_tokens,
        "predicted_ms": 1000 * decode_seconds,
        "predicted_per_second": _divide_or_zero(num_decoded, decode_seconds),
        "draft_n": record.num_draft_tokens,
        "draft_n_accepted": record.num_accepted_tokens,
    }


def serialize_request(record: RequestRecord) -> Json:
    return {
        "id": record.id,
        "protocol": record.protocol,
        "model": record.model,
        "time": record.arrival_time,
        "started": record.queue_seconds,
        "first_token": record.ttft_seconds,
        "ended": record.total_seconds,
        "finish": record.finish_reason,
        "status": record.error_status,
        "error": record.error_message,
        "computed_tokens": record.num_computed_tokens,
        **serialize_counts(record),
        **serialize_cache_report(record),
    }


def serialize_model_state(status: ModelStatus) -> Json:
    progress = status.progress
    return {
        "state": status.state,
        "progress": progress and {"done_bytes": progress[0], "total_bytes": progress[1]},
    }


def serialize_engine_status(context: ServingContext) -> dict[str, dict[str, int]]:
    status, scheduler = context.engine.status, context.engine.core.scheduler
    return {
        "memory": {
            "budget": scheduler.memory.total_bytes,
            "weights": sum(status.weight_bytes.values()),
            "live": status.state_bytes,
            "cache": status.ram_cache_bytes,
            "scratch": scheduler.memory.max_scratch_bytes,
            "mlx_active": status.active_bytes,
        },
        "ram_cache": {"bytes": status.ram_cache_bytes, "limit": scheduler.policy.max_ram_bytes},
        "disk_cache": {
            "bytes": status.disk_cache_bytes,
            "limit": context.settings.disk_cache,
            "written": status.bytes_written,
        },
        "prefill_ahead": {"tokens": status.num_prefill_ahead_tokens},
        "scheduler": {
            "computed_tokens": status.num_computed_tokens,
            "preemptions": status.num_preemptions,
        },
    }


def serialize_stats(context: ServingContext) -> Json:
    # Read first: the engine publishes its status before it becomes idle.
    is_idle = (
        context.models.is_idle and context.engine.is_idle and not context.metrics.active_records
    )
    metrics, status, config = context.metrics, context.engine.status, context.models.config
    totals = metrics.get_totals()
    model_statuses = {name: context.models.get_status(name) for name in config.models}
    return {
        "requests": totals.num_requests,
        "cache_misses": totals.num_cache_misses,
        **serialize_counts(totals),
        "hit_rate": compute_percentage(totals.num_cached_tokens, totals.num_prompt_tokens),
        "acceptance_rate": compute_percentage(totals.num_accepted_tokens, totals.num_draft_tokens),
        # An estimate, at each model's mean prefill speed.
        "seconds_saved": sum(
            _divide_or_zero(t.num_cached_tokens * t.prefill_seconds, t.num_prefilled_tokens)
            for t in metrics.totals_by_model.values()
        ),
        "prefill_tokens_per_second": _divide_or_zero(
            totals.num_prefilled_tokens, totals.prefill_seconds
        ),
        "decode_tokens_per_second": _divide_or_zero(
            totals.num_decoded_tokens, totals.decode_seconds
        ),
        **serialize_engine_status(context),
        "models": [
            {
                "name": name,
                "default": name == config.default,
                "loaded": bool(model_status.loaded_bytes),
                "bytes": model_status.loaded_bytes,
                **serialize_model_state(model_status),
            }
            for name, model_status in model_statuses.items()
        ],
        "running": [
            serialize_request(record) | {"computed_tokens": status.computed_tokens.get(request_id)}
            for request_id, record in metrics.active_records.items()
        ],
        "idle": is_idle,
    }


def serialize_replay_stats(totals: Totals, num_entries: int, num_bytes: int) -> Json:
    return {
        "reasoningReplays": totals.num_replayed_turns,
        "reasoningReplayRate": compute_percentage(totals.num_replay_requests, totals.num_requests),
        "requests": totals.num_requests,
        "misses": totals.num_replay_misses,
        "tokensRestored": totals.num_restored_tokens,
        "entries": num_entries,
        "sizeBytes": num_bytes,
    }


def serialize_turn(record: TurnRecord) -> Json:
    return {
        "toolCallId": record.public_id,
        "model": record.model,
        "reasoning": record.reasoning,
        "answer": record.answer,
        "calls": [
            {"id": c.id, "name": c.name, "arguments": c.arguments} for c in record.tool_calls
        ],
        "tokens": len(record.token_ids),
        "createdAt": _format_timestamp(record.created_at),
        "expiresAt": _format_timestamp(record.expires_at),
    }


def compute_percentage(part: int, total: int) -> float:
    return round(100 * _divide_or_zero(part, total), 2)


def _divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
