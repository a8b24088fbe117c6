"""POST /tokenize and /detokenize."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse

from omlx_lite.api.protocols.chat_completions import ChatCompletionBody
from omlx_lite.api.protocols.completions import TokenIds
from omlx_lite.api.validation import RequestModel, read_body, validate_fields
from omlx_lite.errors import RequestError
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.request_renderer import COUNT_LIMIT_FACTOR


class _TokenizeBody(RequestModel, extra="allow"):
    model: str | None = None
    prompt: str | None = None
    content: str | None = None


class _DetokenizeBody(RequestModel):
    model: str | None = None
    tokens: TokenIds


async def tokenize_text(context: ServingContext, request: Request) -> JSONResponse:
    """Takes a `prompt`, or the fields of a chat completion."""
    body = await read_body(request, _TokenizeBody)
    model = await context.models.get_model(body.model)
    if (text := body.content if body.prompt is None else body.prompt) is not None:
        token_ids = await asyncio.to_thread(
            model.tokenizer.encode_text, text, COUNT_LIMIT_FACTOR * model.max_model_len
        )
    elif "messages" in dict(body):
        chat_body = await asyncio.to_thread(validate_fields, dict(body), ChatCompletionBody)
        token_ids = await chat_body.tokenize_prompt(context)
    else:
        raise RequestError("Send a prompt or messages.", param="prompt")
    return JSONResponse(
        {"tokens": token_ids, "count": len(token_ids), "max_model_len": model.max_model_len}
    )


async def detokenize_ids(context: ServingContext, request: Request) -> JSONResponse:
    body = await read_body(request, _DetokenizeBody)
    model = await context.models.get_model(body.model)
    model.check_token_ids(body.tokens, "tokens")
    return JSONResponse(
        {"prompt": await asyncio.to_thread(model.tokenizer.decode_tokens, body.tokens)}
    )
