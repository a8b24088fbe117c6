"""The engine thread, and the interface through which other threads use it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from omlx_lite.engine.commands import (
    AddPoolingRequest,
    AddRequest,
    Command,
    EngineEvent,
    Failed,
    FinishRequest,
)
from omlx_lite.engine.core import EngineCore
from omlx_lite.errors import RequestError, summarize_error

IDLE_POLL_SECONDS = 0.25
ABORT_SECONDS = 5  # for sending the errors

T = TypeVar("T")
Listener = Callable[[list[EngineEvent]], object]
_Call = tuple[Callable[[], Any], Future[Any]]
_Item = Command | _Call | None

log = logging.getLogger(__name__)


class EngineClient:
    """Its public methods are thread-safe. The engine thread alone creates and frees MLX arrays."""

    def __init__(self, core: EngineCore) -> None:
        self.core, core.emit_events = core, self._emit_events
        self.status = core.get_status()
        self.stop_reason: str | None = None
        self.on_stop: Callable[[], object] = lambda: None
        self._queue: SimpleQueue[_Item] = SimpleQueue()
        self._listeners: dict[int, Listener] = {}
        self._lock = threading.Lock()  # nothing may be queued after the thread has stopped
        self._num_queued = self._num_queued_when_idle = 0
        self._thread = threading.Thread(target=self._run_thread, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        """Whether all commands so far are complete, prefill-ahead included."""
        return self._num_queued == self._num_queued_when_idle

    def add_request(self, command: AddRequest | AddPoolingRequest, listener: Listener) -> None:
        """`listener` is called on the engine thread until the request is finished."""
        with self._lock:
            self.check_running()
            self._listeners[command.request.id] = listener
            self._enqueue_item(command)

    def send_command(self, command: Command) -> None:
        with self._lock:
            if isinstance(command, FinishRequest):
                self._listeners.pop(command.request_id, None)
            self._enqueue_item(command)

    def call_in_thread(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` on the engine thread, after the commands sent so far."""
        future: Future[T] = Future()
        with self._lock:
            self.check_running()
            self._enqueue_item((function, future))
        return future

    def check_running(self) -> None:
        if self.stop_reason:
            raise RequestError(f"The engine has stopped: {self.stop_reason}.", status=503)

    def abort_process(self, reason: str) -> None:
        """Fail all requests and end the process, even if the engine thread never returns."""
        log.error("The engine is stopping, because %s.", reason)
        self._fail_requests(reason)
        timer = threading.Timer(ABORT_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _enqueue_item(self, item: _Item) -> None:
        self._num_queued += 1
        self._queue.put(item)

    def _emit_events(self, events: Mapping[int, list[EngineEvent]]) -> None:
        for request_id, request_events in events.items():
            if listener := self._listeners.get(request_id):
                listener(request_events)

    def _run_thread(self) -> None:
        reason = "the server is shutting down"
        try:
            self._run_loop()
            self.core.flush_cache()
        except BaseException as error:
            log.exception("The engine has crashed.")
            reason = summarize_error(error)
        self._fail_requests(reason)
        for item in self._receive_items(0):
            if isinstance(item, tuple) and item[1].set_running_or_notify_cancel():
                item[1].set_exception(RequestError(reason, status=503))
        self.core.runner.close()

    def _fail_requests(self, reason: str) -> None:
        with self._lock:
            self.stop_reason = self.stop_reason or reason
            listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener([Failed(self.stop_reason)])
        self.on_stop()

    def _run_loop(self) -> None:
        core, scheduler, num_received = self.core, self.core.scheduler, 0
        while True:
            is_busy = scheduler.has_work or core.has_dirty_entries
            items = self._receive_items(0 if is_busy else IDLE_POLL_SECONDS)
            for item in items:
                if item is None:
                    return
                if isinstance(item, tuple):
                    self._run_call(*item)
                else:
                    core.handle_command(item)
            num_received += len(items)
            if not (items or scheduler.has_work):
                core.run_idle_tasks()
            if items or scheduler.has_work:
                core.run_step()
            self.status = core.get_status()
            if not (scheduler.has_work or scheduler.running):
                self._num_queued_when_idle = num_received

    def _receive_items(self, timeout: float) -> list[_Item]:
        items = []
        with contextlib.suppress(Empty):
            items.append(self._queue.get(timeout > 0, timeout))
            while True:
                items.append(self._queue.get_nowait())
        return items

    def _run_call(self, function: Callable[[], T], future: Future[T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                result = function()
                self.status = self.core.get_status()  # the caller may read it next
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)
