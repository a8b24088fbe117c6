"""The part of the Hugging Face hub that downloads use, on a loopback port."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # a directory for each hub id
        self.request_paths = []
        self.weight_offsets = []  # the first byte of each request for weights
        self.max_weight_bytes = None  # connections break at this offset
        self.ignores_range = self.corrupts_weights = False
        self.unblocked = threading.Event()  # while it is clear, weights stop halfway
        self.unblocked.set()


@contextlib.contextmanager
def run_fake_hub(home, monkeypatch):
    """Point this process and its children at a new hub, with an empty cache in `home`."""
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"HF_HUB_CACHE": home / "hub", "HF_ASSETS_CACHE": home / "assets"}
        for name, path in variables.items():
            monkeypatch.setenv(name, str(path))
            monkeypatch.setattr(constants, name, str(path))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        try:
            yield hub
        finally:
            hub.unblocked.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.request_paths.append(path)
        hub_id, _, name = path.removeprefix("/api/models").strip("/").partition("/resolve/main/")
        if (directory := hub.repositories.get(hub_id)) is None:
            return self.send_error(404)
        if not name:
            files = [{"rfilename": f.name, "size": f.stat().st_size} for f in directory.iterdir()]
            data = json.dumps({"id": hub_id, "siblings": files}).encode()
        else:
            data = (directory / name).read_bytes()
        byte_range = None if hub.ignores_range else self.headers["Range"]
        offset = int(byte_range.removeprefix("bytes=").rstrip("-")) if byte_range else 0
        self.send_response(206 if byte_range else 200)
        self.send_header("Content-Length", str(len(data) - offset))
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", hashlib.sha1(hub_id.encode()).hexdigest())
        self.end_headers()
        if self.command == "GET" and name.endswith(".safetensors"):
            self.send_weights(data, offset)
        elif self.command == "GET":
            self.wfile.write(data[offset:])

    do_HEAD = do_GET

    def send_weights(self, data, offset):
        hub = self.server
        hub.weight_offsets.append(offset)
        data = (data[::-1] if hub.corrupts_weights else data)[offset : hub.max_weight_bytes]
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data[: len(data) // 2])
            hub.unblocked.wait(30)
            self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *arguments):
        pass
