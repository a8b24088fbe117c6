"""A model's file sizes and config: from its directory, or from the hub before a download."""

import contextlib
import json
import time
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from omlx_lite.errors import summarize_error

# Weights, configs and tokenizer. Never code.
TARGET_WEIGHTS, HEAD_WEIGHTS = "model*.safetensors", "mtp*.safetensors"
FILE_PATTERNS = ["*.json", TARGET_WEIGHTS, HEAD_WEIGHTS, "*.jinja", "merges.txt", "tokenizer.model"]
HUB_TIMEOUT_SECONDS = 3
MANIFEST_TTL_SECONDS, FAILURE_TTL_SECONDS = 30 * 86400, 600


@dataclass(frozen=True)
class Manifest:
    file_sizes: dict[str, int] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the hub gave neither
    fetch_time: float = field(default_factory=time.time)

    @property
    def is_expired(self) -> bool:
        ttl = FAILURE_TTL_SECONDS if self.error else MANIFEST_TTL_SECONDS
        return time.time() - self.fetch_time > ttl

    def count_bytes(self, pattern: str = "*") -> int:
        return sum(size for name, size in self.file_sizes.items() if fnmatchcase(name, pattern))


def is_model_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in FILE_PATTERNS)


def read_directory_manifest(directory: Path) -> Manifest:
    try:
        sizes = {p.name: p.stat().st_size for p in directory.iterdir() if is_model_file(p.name)}
        return Manifest(sizes, dict(json.loads((directory / "config.json").read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        return Manifest(error=summarize_error(error))


def read_cached_manifest(hub_id: str) -> Manifest | None:
    try:
        return Manifest(**json.loads(_get_cache_path(hub_id).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def fetch_manifest(hub_id: str, timeout: float = HUB_TIMEOUT_SECONDS) -> Manifest:
    """Ask the hub, and cache the result. A failure is returned as the manifest's `error`."""
    if constants.HF_HUB_OFFLINE:
        return Manifest(error="HF_HUB_OFFLINE is set")
    try:
        manifest = _request_manifest(hub_id, timeout)
    except Exception as error:
        manifest = Manifest(error=describe_hub_error(error))
        if (cached := read_cached_manifest(hub_id)) and not (cached.error or cached.is_expired):
            return manifest
    with contextlib.suppress(OSError):
        _get_cache_path(hub_id).parent.mkdir(parents=True, exist_ok=True)
        _get_cache_path(hub_id).write_text(json.dumps(asdict(manifest)))
    return manifest


def describe_hub_error(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the hub answered {status}, so it does not exist or needs HF_TOKEN"
    return summarize_error(error)


def _request_manifest(hub_id: str, timeout: float) -> Manifest:
    from huggingface_hub import HfApi, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    files = HfApi().model_info(hub_id, files_metadata=True, timeout=timeout).siblings or []
    sizes = {file.rfilename: file.size or 0 for file in files if is_model_file(file.rfilename)}
    if "config.json" not in sizes:
        return Manifest(sizes)
    url, headers = hf_hub_url(hub_id, "config.json"), build_hf_headers()
    response = get_session().get(url, headers=headers, timeout=timeout, follow_redirects=True)
    return Manifest(sizes, dict(response.raise_for_status().json()))


def _get_cache_path(hub_id: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "omlx-lite", f"{hub_id.replace('/', '--')}.json")
