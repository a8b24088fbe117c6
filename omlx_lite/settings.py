"""The options of `omlx-lite serve`."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from omlx_lite.errors import SetupError

LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    memory: int | None = None  # None: derived from physical memory
    ram_cache: int | None = None  # None: a third of `memory`
    disk_cache: int = 20 * 2**30
    wired_limit: int | None = None  # None: the size of the loaded weights
    reasoning_ttl: float = 24 * 3600
    unload_after: float = 3600
    max_queue: int = 256
    log_level: str = "info"

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise SetupError("--port must be from 0 to 65535.")
        if self.max_queue < 1 or self.memory == 0:
            raise SetupError("--max-queue and --memory must be above 0.")
        if not 0 < self.reasoning_ttl <= 36500 * 86400:
            raise SetupError(
                "--reasoning-ttl must be above 0 and at most 36500d. "
                "To record nothing, set replay_reasoning: false."
            )
        if self.log_level not in LOG_LEVELS:
            raise SetupError(f"--log-level must be one of: {', '.join(LOG_LEVELS)}.")
        if self.api_key is not None and not self.api_key.strip():
            raise SetupError("--api-key is empty. Set a key, or omit the option.")
        if self.api_key is None and not is_loopback(self.host):
            raise SetupError(
                f"Other machines could reach {self.host!r}. Set --api-key to serve on it."
            )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def format_local_url(host: str, port: int) -> str:
    """Return the URL at which a local client reaches a server bound to `host` and `port`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
