"""Routes about the server itself."""

import asyncio
from typing import Annotated

from markdown_it import MarkdownIt
from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse

from omlx_lite.api.serializers import serialize_request, serialize_stats
from omlx_lite.api.validation import RequestModel, read_body
from omlx_lite.serving.context import ServingContext

MAX_MARKDOWN_CHARACTERS = 200_000
# A model's output is untrusted: it gets no HTML, and no image that a browser would fetch.
_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
)


class _MarkdownBody(RequestModel):
    text: Annotated[str, Field(max_length=MAX_MARKDOWN_CHARACTERS)]


async def get_health(context: ServingContext, request: Request) -> JSONResponse:
    has_stopped = context.engine.stop_reason is not None
    return JSONResponse({"status": "failed" if has_stopped else "ok"}, 503 if has_stopped else 200)


async def get_stats(context: ServingContext, request: Request) -> JSONResponse:
    return JSONResponse(serialize_stats(context))


async def list_requests(context: ServingContext, request: Request) -> JSONResponse:
    records = reversed(context.metrics.recent_records)
    return JSONResponse({"requests": [serialize_request(record) for record in records]})


async def delete_cache(context: ServingContext, request: Request) -> JSONResponse:
    await context.erase_conversations()
    return JSONResponse({"deleted": True})


async def render_markdown(context: ServingContext, request: Request) -> JSONResponse:
    body = await read_body(request, _MarkdownBody)
    return JSONResponse({"html": await asyncio.to_thread(_MARKDOWN.render, body.text)})
