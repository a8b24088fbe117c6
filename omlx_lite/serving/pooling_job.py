"""One embedding or reranking request, from its inputs to a matrix in their order."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from omlx_lite.engine.commands import AddPoolingRequest, EngineEvent, Failed, FinishRequest, Pooled
from omlx_lite.engine.pooling import PoolingRequest, PoolingRow
from omlx_lite.errors import RequestError
from omlx_lite.sequences import count_common_prefix
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.pooling_model import PoolingModel

MAX_TOTAL_TOKENS = 2**25
MIN_SHARED_PREFIX_TOKENS = 16  # a shorter one does not pay for its own pass

T = TypeVar("T")


def encode_rows(
    inputs: Sequence[T], encode: Callable[[T], PoolingRow], param: str
) -> list[PoolingRow]:
    rows, num_tokens = [], 0
    for index, value in enumerate(inputs):
        try:
            rows.append(encode(value))
        except ValueError as error:
            raise RequestError(f"{param}[{index}] {error}.", param=f"{param}[{index}]") from None
        if (num_tokens := num_tokens + len(rows[-1].token_ids)) > MAX_TOTAL_TOKENS:
            message = f"{param} has more than {MAX_TOTAL_TOKENS:,} tokens. Send several requests."
            raise RequestError(message, param=param)
    return rows


async def pool_rows(
    context: ServingContext, model: PoolingModel, rows: list[PoolingRow], record: RequestRecord
) -> Any:
    """Return float32 [rows, size]. Cancelling this stops the engine's work."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index].token_ids))
    request = await asyncio.to_thread(_create_request, model, [rows[index] for index in order])
    record.num_cached_tokens = len(request.prefix) * (len(rows) - 1)
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[list[EngineEvent]]()
    context.engine.add_request(
        AddPoolingRequest(request),
        lambda events: loop.call_soon_threadsafe(queue.put_nowait, events),
    )
    context.metrics.active_records[request.id], batches, num_rows = record, [], 0
    try:
        while num_rows < len(rows):
            for event in await queue.get():
                if isinstance(event, Failed):
                    status = 503 if context.engine.stop_reason else 500
                    error = RequestError(
                        f"The forward pass failed: {event.message}.", status=status
                    )
                    record.set_error(error)
                    raise error
                assert isinstance(event, Pooled)
                batches.append(event.outputs)
                num_rows += len(event.outputs)
        record.finish_reason = "stop"
    finally:
        context.engine.send_command(FinishRequest(request.id))
        record.num_uncomputed_tokens = sum(len(rows[i].token_ids) for i in order[num_rows:])
        del context.metrics.active_records[request.id]
        context.metrics.add_record(record)
    return np.concatenate(batches)[np.argsort(order)]


def _create_request(model: PoolingModel, rows: list[PoolingRow]) -> PoolingRequest:
    first, num_shared = rows[0].token_ids, 0
    if model.is_causal and len(rows) > 1:
        num_shared = min(count_common_prefix(first, row.token_ids[:-1]) for row in rows)
    if num_shared < MIN_SHARED_PREFIX_TOKENS:
        num_shared = 0
    else:
        rows = [PoolingRow(row.token_ids[num_shared:]) for row in rows]
    return PoolingRequest(
        model.info, rows, model.pooling.mode, first[:num_shared], model.score_token_ids
    )
