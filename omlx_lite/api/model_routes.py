"""Routes that list, download, load and unload the configured models."""

import asyncio
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse

from omlx_lite.api.serializers import serialize_model_state
from omlx_lite.api.validation import RequestModel, read_body
from omlx_lite.config import Config
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.model_catalog import ModelSummary, summarize_model
from omlx_lite.types import Json


class _ModelBody(RequestModel):
    model: Annotated[str, Field(min_length=1)]


class _UnloadBody(RequestModel):
    model: Annotated[str, Field(min_length=1)] | None = None


async def list_openai_models(context: ServingContext, request: Request) -> JSONResponse:
    config = context.models.config
    names = dict.fromkeys([config.default, *config.models])
    data = await asyncio.to_thread(lambda: [_serialize_openai(context, config, n) for n in names])
    return JSONResponse({"object": "list", "data": data})


async def get_openai_model(context: ServingContext, request: Request) -> JSONResponse:
    config = context.models.config
    name = config.resolve_name(request.path_params["name"])
    return JSONResponse(await asyncio.to_thread(_serialize_openai, context, config, name))


async def list_models(context: ServingContext, request: Request) -> JSONResponse:
    config = context.models.config
    context.models.start_manifest_refresh()  # for a later call
    rows = await asyncio.to_thread(
        lambda: [_serialize_model(context, config, n) for n in config.models]
    )
    return JSONResponse({"models": rows})


async def pull_model(context: ServingContext, request: Request) -> JSONResponse:
    name = context.models.config.resolve_name((await read_body(request, _ModelBody)).model)
    context.models.start_pull(name)
    return JSONResponse({"model": name}, 202)


async def load_model(context: ServingContext, request: Request) -> JSONResponse:
    name = context.models.config.resolve_name((await read_body(request, _ModelBody)).model)
    context.models.start_load(name)
    return JSONResponse({"model": name}, 202)


async def unload_model(context: ServingContext, request: Request) -> JSONResponse:
    name = (await read_body(request, _UnloadBody)).model
    names = await context.models.unload_models(name and context.models.config.resolve_name(name))
    return JSONResponse({"unloaded": names})


def _summarize_model(context: ServingContext, config: Config, name: str) -> ModelSummary:
    """An open model replaces the estimates with its own values."""
    entry, model = config.models[name], context.models.opened.get(name)
    summary = summarize_model(entry, context.engine.core.scheduler.memory.total_bytes)
    if model is None or model.config != entry:
        return summary
    return replace(
        summary, max_model_len=model.max_model_len, task=model.task, takes_images=model.takes_images
    )


def _serialize_openai(context: ServingContext, config: Config, name: str) -> Json:
    summary = _summarize_model(context, config, name)
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "omlx-lite",
        "max_model_len": summary.max_model_len or None,
        "task": summary.task,
        "input_modalities": ["text", "image"] if summary.takes_images else ["text"],
    }


def _serialize_model(context: ServingContext, config: Config, name: str) -> Json:
    status, summary = context.models.get_status(name), _summarize_model(context, config, name)
    return {
        "name": name,
        "source": config.models[name].source,
        "default": name == config.default,
        "task": summary.task,
        "images": summary.takes_images,
        "downloaded": summary.is_downloaded,
        **serialize_model_state(status),
        "size_bytes": summary.size_bytes,
        "loaded_bytes": status.loaded_bytes,
        "max_model_len": summary.max_model_len,
        "error": status.error,
    }
