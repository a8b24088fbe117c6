"""A TCP proxy on loopback that records the bytes that clients send to a server."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class RecordingProxy:
    port: int
    recordings: list[bytearray]  # one per connection

    def has_received(self, text: str) -> bool:
        return any(text.encode() in recording for recording in self.recordings)


def forward_bytes(source: socket.socket, destination: socket.socket, recording: bytearray) -> None:
    with contextlib.suppress(OSError):  # either peer may reset its connection
        while chunk := source.recv(65536):
            recording += chunk
            destination.sendall(chunk)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def launch_recording_proxy(server_port: int) -> Iterator[RecordingProxy]:
    recordings: list[bytearray] = []

    class ConnectionHandler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            recordings.append(recording := bytearray())
            with socket.create_connection(("127.0.0.1", server_port)) as upstream:
                arguments = (self.request, upstream, recording)
                threading.Thread(target=forward_bytes, args=arguments, daemon=True).start()
                forward_bytes(upstream, self.request, bytearray())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ConnectionHandler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield RecordingProxy(proxy.server_address[1], recordings)
        finally:
            proxy.shutdown()
