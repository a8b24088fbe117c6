"""`omlx-lite serve`: running the server, and shutting it down in order."""

import asyncio
import contextlib
import gc
import json
import logging
import shlex
import signal
import socket
import sys

import uvicorn

from omlx_lite.api.app import create_app
from omlx_lite.cli.assembly import open_context
from omlx_lite.cli.follower import run_follower
from omlx_lite.config import Config
from omlx_lite.errors import SetupError
from omlx_lite.ranks.group import is_follower
from omlx_lite.settings import Settings, format_local_url

SHUTDOWN_GRACE_SECONDS = 2

log = logging.getLogger(__name__)


def run_server(settings: Settings, config: Config) -> None:
    _configure_logging(settings.log_level)
    # Uvicorn raises the signal again after it stops. As an exception, it lets the cache flush.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # With the default interval, the engine thread would delay each token by up to 5 ms.
    sys.setswitchinterval(0.001)
    # A full collection stops every thread, so exclude the libraries' objects from it.
    gc.freeze()
    if is_follower():
        return run_follower(settings, config)
    with (
        contextlib.suppress(KeyboardInterrupt),
        _bind_socket(settings) as listener,
        open_context(settings, config) as context,
    ):
        uvicorn_config = uvicorn.Config(
            create_app(context),
            log_config=None,
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
            timeout_keep_alive=75,
        )
        server = uvicorn.Server(uvicorn_config)
        context.engine.on_stop = lambda: setattr(server, "should_exit", True)
        listener.listen()
        max_model_len = context.models.opened[config.default].max_model_len
        _print_banner(settings, listener.getsockname()[1], config.default, max_model_len)
        try:
            server.run([listener])
        finally:
            log.info("Shutting down, and writing the cache to disk.")
        if context.engine.stop_reason:  # not a SetupError, so that a service manager restarts it
            sys.exit(f"omlx-lite: The engine crashed: {context.engine.stop_reason}.")
    log.info("Stopped.")


def _configure_logging(level_name: str) -> None:
    level = logging.getLevelNamesMapping()[level_name.upper()]
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(level, logging.WARNING),  # below that, libraries log URLs and headers
    )
    logging.getLogger("omlx_lite").setLevel(level)
    # Shutdown cancels unfinished requests. Uvicorn counts them, so omit a traceback for each.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)
    )


def _bind_socket(settings: Settings) -> socket.socket:
    """Bound before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another with --port or --host."
        ) from error
    return listener


def _print_banner(settings: Settings, port: int, model_name: str, max_model_len: int) -> None:
    url = format_local_url(settings.host, port)
    body = json.dumps({"model": model_name, "messages": [{"role": "user", "content": "Hello!"}]})
    header = ' -H "Authorization: Bearer $OMLX_LITE_API_KEY"' if settings.api_key else ""
    print(
        f"omlx-lite is serving {model_name} at {url}/v1, with a dashboard at {url}\n"
        f"  Context: {max_model_len:,} tokens.\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{header}"
        f" -d {shlex.quote(body)}",
        flush=True,
    )
