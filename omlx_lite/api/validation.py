"""Reading and validating request bodies: their limits, and the field types that they share."""

import asyncio
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator
from starlette.requests import Request

from omlx_lite.api.body_reader import BodyReader
from omlx_lite.errors import RequestError
from omlx_lite.types import Json

MAX_MESSAGES = 20_000
MAX_TOOLS = 4096
_MAX_INLINE_PARSE_BYTES = 2**16

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

MessageList = Annotated[list[T], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
ToolList = Annotated[list[T], Field(max_length=MAX_TOOLS, fail_fast=True)]


class RequestModel(BaseModel):
    """Unknown fields are ignored, and null is the same as absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict) and None in value.values():
            return {key: item for key, item in value.items() if item is not None}
        return value


async def read_body(request: Request, model_class: type[M]) -> M:
    reader = BodyReader(request.headers.get("content-length", ""))
    async for chunk in request.stream():
        reader.append_chunk(chunk)
    if reader.num_bytes < _MAX_INLINE_PARSE_BYTES:
        return _parse_body(reader, model_class)
    return await asyncio.to_thread(_parse_body, reader, model_class)


def validate_fields(fields: Json, model_class: type[M]) -> M:
    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        # Of a union's errors, the deepest concerns the member that the client meant.
        details = max(
            error.errors(include_input=False, include_url=False), key=lambda e: len(e["loc"])
        )
        steps = (str(step)[:60] for step in details["loc"])
        param = ".".join(step for step in steps if "[" not in step and not step.startswith("_"))
        raise RequestError(f"{param}: {details['msg']}.", param=param) from None


def _parse_body(reader: BodyReader, model_class: type[M]) -> M:
    if not isinstance(value := reader.parse_body(), dict):
        raise RequestError("The request body must be a JSON object.")
    return validate_fields(value, model_class)
