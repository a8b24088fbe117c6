"""A generation request, from its arrival until its model is open and its prompt is rendered."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from omlx_lite.api import streaming
from omlx_lite.api.errors import create_error_response, log_failure, to_request_error
from omlx_lite.api.preludes import Prelude
from omlx_lite.api.streaming import EventStream, PendingResponse
from omlx_lite.api.validation import RequestModel, read_body
from omlx_lite.errors import ContextOverflowError
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.model_registry import lookup_observer

CreateResponse = Callable[[ServingContext, Request, float], Coroutine[Any, Any, PendingResponse]]


class _StreamField(RequestModel):
    stream: bool = False


class GenerationEndpoint:
    """An ASGI app."""

    def __init__(
        self, context: ServingContext, create_response: CreateResponse, prelude: Prelude
    ) -> None:
        self._context, self._create_response, self._prelude = context, create_response, prelude

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord(self._prelude.protocol, "", 0, time.time())  # used if it is refused
        stream = EventStream(send)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._context.acquire_request_slot())
                response = await self._prepare_response(scope, receive, stream, record)
            except Exception as cause:
                error = to_request_error(cause)
                if isinstance(error, ContextOverflowError):
                    record.num_prompt_tokens = error.num_tokens
                self._context.metrics.add_refusal(record, error)
                if stream.is_started:
                    log_failure(scope, error)
                    await stream.send_frames(self._prelude.write_error(error), more_body=False)
                else:
                    await create_error_response(scope, error)(scope, receive, send)
            else:
                await streaming.send_response(response, stream, scope, receive, send)

    async def _prepare_response(
        self, scope: Scope, receive: Receive, stream: EventStream, record: RequestRecord
    ) -> PendingResponse:
        """Run the protocol's handler. If that has to wait for its model, keep the client alive."""
        body_messages: list[Message] = []  # kept until the lookup, for the `stream` field
        must_wait = asyncio.get_running_loop().create_future()

        async def receive_and_keep() -> Message:
            body_messages.append(await receive())
            return body_messages[-1]

        def observe_lookup(name: str, is_waiting: bool) -> None:
            record.model = name
            if not must_wait.done():
                must_wait.set_result(is_waiting)

        token = lookup_observer.set(observe_lookup)
        request = Request(scope, receive_and_keep)
        handler = asyncio.create_task(
            self._create_response(self._context, request, record.arrival_time)
        )
        lookup_observer.reset(token)
        tasks: list[asyncio.Future[Any]] = [handler]
        try:
            await asyncio.wait([handler, must_wait], return_when=asyncio.FIRST_COMPLETED)
            if must_wait.done() and must_wait.result():
                tasks.append(
                    asyncio.create_task(self._send_heartbeats(scope, body_messages, stream))
                )
                tasks.append(asyncio.create_task(streaming.wait_for_disconnect(receive)))
                await asyncio.wait([handler, tasks[-1]], return_when=asyncio.FIRST_COMPLETED)
                if not handler.done():
                    raise ClientDisconnect
            body_messages.clear()
            return await handler
        finally:
            for task in tasks:
                task.cancel()

    async def _send_heartbeats(
        self, scope: Scope, body_messages: list[Message], stream: EventStream
    ) -> None:
        async def replay_message() -> Message:
            return body_messages.pop(0)

        is_streamed = (await read_body(Request(scope, replay_message), _StreamField)).stream
        while is_streamed:
            await stream.send_frames([self._prelude.heartbeat])
            await asyncio.sleep(streaming.HEARTBEAT_SECONDS)
