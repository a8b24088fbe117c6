"""Running a request's generations, and sending what its protocol makes of their events."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from omlx_lite.api.errors import create_error_response, log_failure, to_request_error
from omlx_lite.errors import RequestError
from omlx_lite.serving.generation import Generation, GenerationEvent, RequestOutput
from omlx_lite.types import Json

HEARTBEAT_SECONDS = 5.0
KEEP_ALIVE_COMMENT = ": keep-alive"
MAX_CONCURRENT_GENERATIONS = 32  # of one request, so that a list of prompts cannot fill the engine
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
# ASCII, because some clients split lines at Unicode separators.
_encode_json = json.JSONEncoder(separators=(",", ":")).encode

Frames = Iterable[Json | str]


class ResponseWriter(Protocol):
    """Translates events into a protocol's stream frames, or into one body."""

    def write_start(self) -> Frames: ...
    def write_event(self, choice: int, event: GenerationEvent) -> Frames: ...
    def write_heartbeat(self) -> Frames: ...
    def write_error(self, error: RequestError) -> Frames: ...
    def write_end(self, outputs: list[RequestOutput]) -> Frames: ...
    def create_body(self, outputs: list[RequestOutput]) -> Json: ...


@dataclass(frozen=True)
class PendingResponse:
    generations: Sequence[Generation]
    writer: ResponseWriter
    is_streamed: bool
    before_end: Callable[[], None] | None = None  # blocking; runs before the last frame is sent


class EventStream:
    """A response of server-sent events. Its headers go with the first frames."""

    def __init__(self, send: Send) -> None:
        self._send, self.is_started = send, False

    async def send_frames(self, frames: Frames, more_body: bool = True) -> None:
        if not self.is_started:
            self.is_started = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        body = "".join(map(_format_frame, frames)).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": more_body})


async def send_response(
    response: PendingResponse, stream: EventStream, scope: Scope, receive: Receive, send: Send
) -> None:
    """A disconnect cancels the work, whether the response is streamed or not."""
    sender = _ResponseSender(response, scope)
    # Each generation has its own task, so that a slow client never blocks the engine.
    async with asyncio.TaskGroup() as group:
        workers = [
            group.create_task(sender.run_generation(i)) for i in range(len(response.generations))
        ]
        work = (
            sender.send_stream(stream) if response.is_streamed else sender.send_body(receive, send)
        )
        ends = [group.create_task(work), group.create_task(wait_for_disconnect(receive))]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for task in (*workers, *ends):
            task.cancel()


class _ResponseSender:
    def __init__(self, response: PendingResponse, scope: Scope) -> None:
        self._response, self._writer, self._scope = response, response.writer, scope
        self._queue: asyncio.Queue[tuple[int, GenerationEvent | Exception]] = asyncio.Queue()
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_GENERATIONS)
        self._num_unfinished = len(response.generations)
        self._frames: list[Json | str] = []

    async def run_generation(self, choice: int) -> None:
        try:
            async with self._semaphore:
                await self._response.generations[choice].run(
                    lambda event: self._queue.put_nowait((choice, event))
                )
        except Exception as error:
            self._queue.put_nowait((choice, error))

    async def send_body(self, receive: Receive, send: Send) -> None:
        try:
            while self._num_unfinished:
                await self._translate_events()
                self._frames.clear()
            response = JSONResponse(self._writer.create_body(await self._finish_outputs()))
        except Exception as error:
            response = create_error_response(self._scope, to_request_error(error))
        await response(self._scope, receive, send)

    async def send_stream(self, stream: EventStream) -> None:
        self._frames += self._writer.write_start()
        try:
            while self._num_unfinished:
                frames, self._frames = self._frames, []
                await stream.send_frames(frames)
                try:
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._translate_events()
                except TimeoutError:
                    self._frames += self._writer.write_heartbeat()
            self._frames += self._writer.write_end(await self._finish_outputs())
        except Exception as error:
            log_failure(self._scope, failure := to_request_error(error))
            self._frames += self._writer.write_error(failure)
        await stream.send_frames(self._frames, more_body=False)

    async def _translate_events(self) -> None:
        """Wait until there is a frame, and translate every other event that is ready."""
        while self._num_unfinished and not (self._frames and self._queue.empty()):
            choice, event = await self._queue.get()
            if isinstance(event, Exception):
                raise event
            self._frames += self._writer.write_event(choice, event)
            self._num_unfinished -= isinstance(event, RequestOutput)

    async def _finish_outputs(self) -> list[RequestOutput]:
        if self._response.before_end:
            await asyncio.to_thread(self._response.before_end)
        return [generation.output for generation in self._response.generations]


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _format_frame(frame: Json | str) -> str:
    if frame == KEEP_ALIVE_COMMENT:
        return f"{frame}\n\n"
    if isinstance(frame, str):
        return f"data: {frame}\n\n"
    event_line = f"event: {frame['type']}\n" if "type" in frame else ""
    return f"{event_line}data: {_encode_json(frame)}\n\n"
