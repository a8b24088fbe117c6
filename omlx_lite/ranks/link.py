"""A TCP connection between rank 0 and another rank, for steps and for noticing a lost rank.

MLX's collectives carry the tensors. They cannot carry this: they poll while they wait, and have no
timeout.
"""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

HEARTBEAT_SECONDS, TIMEOUT_SECONDS = 3, 20


class RankLostError(Exception):
    pass


class Link:
    """Each message is one line of JSON, and an empty line is a heartbeat."""

    def __init__(self, connection: socket.socket, peer_rank: int) -> None:
        connection.settimeout(TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer_rank, self._connection = peer_rank, connection
        self.on_loss: Callable[[str], object] = lambda reason: None  # called on another thread
        self._loss_reason = f"rank {peer_rank} was lost"
        self._lines, self._send_lock = SimpleQueue[bytes](), threading.Lock()
        self._is_closed = False
        for target in (self._receive_lines, self._send_heartbeats):
            threading.Thread(target=target, name=f"rank {peer_rank}", daemon=True).start()

    def send_message(self, message: Any) -> None:
        self._send_line(json.dumps(message, separators=(",", ":")))

    def receive_message(self) -> Any:
        if not (line := self._lines.get()):
            self._lines.put(line)
            raise RankLostError(self._loss_reason)
        return json.loads(line)

    def expect_close(self) -> None:
        self._is_closed = True

    def _send_line(self, text: str) -> None:
        try:
            with self._send_lock:
                self._connection.sendall(text.encode() + b"\n")
        except OSError as error:
            raise RankLostError(self._loss_reason) from error

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(RankLostError):
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self._send_line("")

    def _receive_lines(self) -> None:
        with contextlib.suppress(OSError), self._connection.makefile("rb") as file:
            for line in file:
                if len(line) > 1 and line.endswith(b"\n"):
                    self._lines.put(line)
        self._lines.put(b"")
        if not self._is_closed:
            self.on_loss(self._loss_reason)
