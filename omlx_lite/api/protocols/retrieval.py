"""POST /v1/embeddings, as OpenAI defines it, and POST /v1/rerank, in Cohere's shape."""

import asyncio
import base64
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from omlx_lite.api.protocols.completions import TokenIds, wrap_single_prompt
from omlx_lite.api.streaming import wait_for_disconnect
from omlx_lite.api.validation import RequestModel, read_body
from omlx_lite.engine.pooling import PoolingRow
from omlx_lite.errors import RequestError
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.pooling_job import encode_rows, pool_rows
from omlx_lite.serving.pooling_model import PoolingModel
from omlx_lite.types import Json

MAX_INPUTS = 16_384

T = TypeVar("T")
InputList = Annotated[list[T], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]


class _Body(RequestModel):
    model: str | None = None
    instruction: str = ""
    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None  # vLLM's

    def get_truncated_length(self, model: PoolingModel) -> int | None:
        if (length := self.truncate_prompt_tokens) and length > 0:
            return min(length, model.max_model_len)
        return model.max_model_len if self.truncate or length else None


class _EmbeddingBody(_Body):
    input: Annotated[InputList[str | TokenIds], BeforeValidator(wrap_single_prompt)]
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"


class _Document(RequestModel, extra="forbid"):
    text: str


class _RerankBody(_Body):
    query: Annotated[str, Field(pattern=r"\S")]
    documents: InputList[str | _Document]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None


async def create_embeddings(context: ServingContext, request: Request) -> Response:
    arrival_time, body = time.time(), await read_body(request, _EmbeddingBody)
    model = await context.models.get_pooling_model(body.model, "embedding")
    if (body.dimensions or 0) > model.info.output_size:
        message = f"dimensions must be at most {model.info.output_size} for {model.name}."
        raise RequestError(message, param="dimensions")
    length = body.get_truncated_length(model)
    rows = await _encode_rows(
        body.input, lambda v: model.encode_input(v, body.instruction, length), "input"
    )
    record = _create_record("embeddings", model, rows, arrival_time)
    vectors = await _run_until_disconnect(request, pool_rows(context, model, rows, record))
    content = await asyncio.to_thread(_serialize_embeddings, body, model, vectors, record)
    return Response(content, media_type="application/json")


async def rerank_documents(context: ServingContext, request: Request) -> Response:
    arrival_time, body = time.time(), await read_body(request, _RerankBody)
    model = await context.models.get_pooling_model(body.model, "rerank")
    texts = [d if isinstance(d, str) else d.text for d in body.documents]

    def encode_document(text: str) -> PoolingRow:
        text = (
            model.truncate_text(text, body.max_tokens_per_doc) if body.max_tokens_per_doc else text
        )
        return model.encode_pair(
            body.query, text, body.instruction, body.get_truncated_length(model)
        )

    rows = await _encode_rows(texts, encode_document, "documents")
    record = _create_record("rerank", model, rows, arrival_time)
    logits = (await _run_until_disconnect(request, pool_rows(context, model, rows, record)))[:, 0]
    scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()  # the sigmoid
    results: list[Json] = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
    ]
    content = {"id": f"rerank-{record.id}", "results": results, **_serialize_envelope(record)}
    return Response(to_json(content), media_type="application/json")


async def _run_until_disconnect(request: Request, work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)
    disconnect = asyncio.create_task(wait_for_disconnect(request.receive))
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _encode_rows(
    inputs: Sequence[T], encode: Callable[[T], PoolingRow], param: str
) -> list[PoolingRow]:
    return await asyncio.to_thread(encode_rows, inputs, encode, param)


def _create_record(
    protocol: str, model: PoolingModel, rows: list[PoolingRow], arrival_time: float
) -> RequestRecord:
    return RequestRecord(protocol, model.name, sum(len(r.token_ids) for r in rows), arrival_time)


def _serialize_envelope(record: RequestRecord) -> Json:
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], record.num_prompt_tokens)
    return {"model": record.model, "usage": usage}


def _serialize_embeddings(
    body: _EmbeddingBody, model: PoolingModel, vectors: Any, record: RequestRecord
) -> bytes:
    vectors = vectors[:, : body.dimensions]
    if model.pooling.is_normalized:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    items = []
    for index, vector in enumerate(vectors):  # one call for all of them would hold the GIL
        is_float = body.encoding_format == "float"
        embedding = vector.tolist() if is_float else base64.b64encode(vector.tobytes())
        items.append(to_json({"object": "embedding", "index": index, "embedding": embedding}))
    envelope = to_json({"object": "list", **_serialize_envelope(record)})
    return b'%s,"data":[%s]}' % (envelope[:-1], b",".join(items))
