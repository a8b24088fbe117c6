"""/api/cache/reasoning: reading, writing and deleting recorded turns."""

import asyncio
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse

from omlx_lite.api.serializers import serialize_replay_stats, serialize_turn
from omlx_lite.api.validation import RequestModel, read_body, validate_fields
from omlx_lite.errors import RequestError
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import Totals
from omlx_lite.storage.turn_store import TurnRecord
from omlx_lite.types import Json


class _Query(RequestModel):
    model: str | None = None
    limit: Annotated[int, Field(ge=0, le=1000)] = 50
    offset: Annotated[int, Field(ge=0, le=2**53)] = 0


class _Entry(RequestModel):
    public_id: str = Field(alias="toolCallId", min_length=1, max_length=256)
    reasoning: str | Json
    model: Annotated[str, Field(max_length=256)] = ""


async def list_entries(context: ServingContext, request: Request) -> JSONResponse:
    query, store = validate_fields(dict(request.query_params), _Query), context.turn_store
    sizes, records = await asyncio.to_thread(
        lambda: (store.get_totals(), store.list_records(query.model, query.limit, query.offset))
    )
    totals = context.metrics.totals_by_model
    stats_by_model = {
        model: serialize_replay_stats(totals.get(model, Totals()), *sizes.get(model, (0, 0)))
        for model in sorted(sizes.keys() | totals.keys())
    }
    num_entries, num_bytes = (sum(pair[i] for pair in sizes.values()) for i in (0, 1))
    stats = serialize_replay_stats(context.metrics.get_totals(), num_entries, num_bytes)
    return JSONResponse(
        {
            "stats": stats | {"byModel": stats_by_model},
            "entries": [serialize_turn(record) for record in records],
            "total": num_entries if query.model is None else sizes.get(query.model, (0, 0))[0],
        }
    )


async def add_entry(context: ServingContext, request: Request) -> JSONResponse:
    entry = await read_body(request, _Entry)
    record = TurnRecord(entry.model, reasoning=entry.reasoning, public_id=entry.public_id)
    await asyncio.to_thread(context.turn_store.add_record, record)
    return JSONResponse({"toolCallId": entry.public_id, "reasoning": entry.reasoning})


async def clear_entries(context: ServingContext, request: Request) -> JSONResponse:
    await asyncio.to_thread(context.database.clear_rows)
    return JSONResponse({"deleted": True})


async def get_entry(context: ServingContext, request: Request) -> JSONResponse:
    public_id = request.path_params["public_id"]
    if not (record := await asyncio.to_thread(context.turn_store.find_record, public_id)):
        raise _create_not_found_error()
    return JSONResponse(serialize_turn(record) | {"toolCallId": public_id})


async def delete_entry(context: ServingContext, request: Request) -> JSONResponse:
    if not await asyncio.to_thread(
        context.turn_store.delete_record, request.path_params["public_id"]
    ):
        raise _create_not_found_error()
    return JSONResponse({"deleted": True})


def _create_not_found_error() -> RequestError:
    return RequestError("No reasoning is stored under this id.", status=404, param="toolCallId")
