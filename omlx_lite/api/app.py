"""The routes."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from omlx_lite.api import admin, model_routes, preludes, reasoning_store
from omlx_lite.api.errors import create_error_response, to_request_error
from omlx_lite.api.generation_endpoint import GenerationEndpoint
from omlx_lite.api.middleware import AccessMiddleware
from omlx_lite.api.prometheus import PrometheusExporter
from omlx_lite.api.protocols import (
    chat_completions,
    completions,
    messages,
    responses,
    retrieval,
    tokenize,
)
from omlx_lite.errors import RequestError, SetupError
from omlx_lite.serving.context import ServingContext

DASHBOARD_DIRECTORY = Path(__file__).parent.parent / "dashboard"
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}

Handler = Callable[[ServingContext, Request], Awaitable[Response]]


def create_app(context: ServingContext) -> Starlette:
    def create_route(method: str, path: str, handler: Handler) -> Route:
        async def handle_request(request: Request) -> Response:
            with context.acquire_request_slot() if method == "POST" else contextlib.nullcontext():
                return await handler(context, request)

        return Route(path, handle_request, methods=[method])

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        loops = (context.purge_periodically(), context.reload_periodically())
        tasks = [asyncio.create_task(loop) for loop in loops]
        yield
        for task in tasks:
            task.cancel()

    generation_handlers = {
        "/v1/chat/completions": (chat_completions.create_chat_completion, preludes.CHAT),
        "/v1/completions": (completions.create_completion, preludes.COMPLETIONS),
        "/v1/messages": (messages.create_message, preludes.MESSAGES),
        "/v1/responses": (responses.create_response, preludes.RESPONSES),
    }
    handlers: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/messages/count_tokens", messages.count_tokens),
        ("GET", "/v1/responses/{response_id}", responses.get_response),
        ("DELETE", "/v1/responses/{response_id}", responses.delete_response),
        ("POST", "/v1/embeddings", retrieval.create_embeddings),
        ("POST", "/v1/rerank", retrieval.rerank_documents),
        ("POST", "/tokenize", tokenize.tokenize_text),
        ("POST", "/detokenize", tokenize.detokenize_ids),
        ("GET", "/v1/models", model_routes.list_openai_models),
        ("GET", "/v1/models/{name:path}", model_routes.get_openai_model),
        ("GET", "/api/models", model_routes.list_models),
        ("POST", "/api/models/pull", model_routes.pull_model),
        ("POST", "/api/models/load", model_routes.load_model),
        ("POST", "/api/models/unload", model_routes.unload_model),
        ("POST", "/api/markdown", admin.render_markdown),
        ("GET", "/health", admin.get_health),
        ("GET", "/metrics", PrometheusExporter(context).get_metrics),
        ("GET", "/api/stats", admin.get_stats),
        ("GET", "/api/requests", admin.list_requests),
        ("DELETE", "/api/cache", admin.delete_cache),
        ("GET", "/api/cache/reasoning", reasoning_store.list_entries),
        ("POST", "/api/cache/reasoning", reasoning_store.add_entry),
        ("DELETE", "/api/cache/reasoning", reasoning_store.clear_entries),
        ("GET", "/api/cache/reasoning/{public_id:path}", reasoning_store.get_entry),
        ("DELETE", "/api/cache/reasoning/{public_id:path}", reasoning_store.delete_entry),
        ("GET", "/", _get_dashboard),
    ]
    routes = [
        *(
            Route(path, GenerationEndpoint(context, create, prelude), methods=["POST"])
            for path, (create, prelude) in generation_handlers.items()
        ),
        *(create_route(*handler) for handler in handlers),
        Mount("/static", StaticFiles(directory=DASHBOARD_DIRECTORY)),
    ]
    middleware = [Middleware(AccessMiddleware, context.settings)]
    if origins := context.settings.allow_origins:  # outermost, because a preflight has no API key
        middleware.insert(
            0,
            Middleware(
                CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
            ),
        )
    error_classes = (
        RequestError,
        SetupError,
        HTTPException,
        ClientDisconnect,
        sqlite3.Error,
        Exception,
    )
    return Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers=dict.fromkeys(error_classes, _handle_error),
        lifespan=lifespan,
    )


async def _get_dashboard(context: ServingContext, request: Request) -> Response:
    return FileResponse(DASHBOARD_DIRECTORY / "index.html", headers=_PAGE_HEADERS)


async def _handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {path}", status=error.status_code)
    return create_error_response(request.scope, to_request_error(error))
