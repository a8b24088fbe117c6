"""Locating a model's files, detecting their replacement, and hashing them once."""

import contextlib
import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128

from omlx_lite.errors import SetupError
from omlx_lite.storage.hub_cache import find_complete_snapshot, find_snapshot
from omlx_lite.storage.manifest import (
    HEAD_WEIGHTS,
    HUB_TIMEOUT_SECONDS,
    TARGET_WEIGHTS,
    Manifest,
    fetch_manifest,
    is_model_file,
)
from omlx_lite.types import Json

MODEL_TIMEOUT_SECONDS = 20  # a head is optional, so it gets the shorter HUB_TIMEOUT_SECONDS
DIGEST_DIRECTORY = "digests"
# A file this new could change again without a change to its timestamps.
MIN_FILE_AGE_NS = 2 * 10**9


@dataclass(frozen=True)
class ModelFiles:
    """A model directory at one point in time."""

    directory: Path
    identities: tuple[str, ...]

    @classmethod
    def from_directory(cls, directory: Path) -> "ModelFiles":
        paths = sorted(path for path in directory.glob("*") if is_model_file(path.name))
        return cls(directory, tuple(map(get_file_identity, paths)))

    def has_changed(self) -> bool:
        return self != ModelFiles.from_directory(self.directory)

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise SetupError(f"The files in {self.directory} changed while being read. Retry.")

    def list_weight_paths(self, includes_head: bool = True) -> list[Path]:
        patterns = [TARGET_WEIGHTS, HEAD_WEIGHTS] if includes_head else [TARGET_WEIGHTS]
        return [path for pattern in patterns for path in sorted(self.directory.glob(pattern))]

    def compute_digest(self, data_directory: Path | None, includes_head: bool = False) -> bytes:
        """Return the concatenated digests of the config and of each weight file."""
        paths = [self.directory / "config.json", *self.list_weight_paths(includes_head)]
        try:
            return b"".join(_compute_file_digest(path, data_directory) for path in paths)
        except OSError as error:
            raise SetupError(f"{error.filename} cannot be read: {error.strerror}.") from error


def get_file_identity(path: Path) -> str:
    """Unlike the modification time, the inode and the change time cannot be restored."""
    try:
        stat = path.stat()
    except OSError:
        return ""
    return f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def find_local_directory(source: str, is_head: bool = False) -> Path | None:
    """Return the directory of a configured source, if it needs no download."""
    if Path(source).is_absolute():
        return Path(source) if (Path(source) / "config.json").is_file() else None
    return find_complete_snapshot(source, is_head)


def resolve_model_directory(source: str) -> Path:
    """Return the directory of a configured source. Only an incomplete hub model is downloaded."""
    return _resolve_directory(source, MODEL_TIMEOUT_SECONDS, is_head=False)


def resolve_head_directory(source: str) -> Path:
    return _resolve_directory(source, HUB_TIMEOUT_SECONDS, is_head=True)


def require_manifest(hub_id: str, timeout: float, is_head: bool = False) -> Manifest:
    """Return the hub's current manifest, if it lists the files of a checkpoint."""
    manifest = fetch_manifest(hub_id, timeout)
    if manifest.error:
        raise SetupError(
            f"{hub_id} is not a directory, and could not be downloaded: {manifest.error}. "
            "Check the name and the network."
        )
    weights = "*.safetensors" if is_head else TARGET_WEIGHTS
    for pattern in ("config.json", weights, *(() if is_head else ["tokenizer_config.json"])):
        if not manifest.count_bytes(pattern):
            raise SetupError(
                f"{hub_id} has no {pattern}. Name an MLX or safetensors checkpoint, not a GGUF one."
            )
    return manifest


def read_max_model_len(source: str) -> int | None:
    """Return the context length in a model's config, or None if that is not on this machine."""
    directory = Path(source) if Path(source).is_absolute() else find_snapshot(source)
    with contextlib.suppress(OSError, ValueError):
        if directory:
            return get_max_model_len(json.loads((directory / "config.json").read_bytes()))
    return None


def get_max_model_len(config: Json) -> int:
    return int(config.get("text_config", config).get("max_position_embeddings", 32768))


def _resolve_directory(source: str, timeout: float, is_head: bool) -> Path:
    if directory := find_local_directory(source, is_head):
        return directory
    if Path(source).is_absolute():
        cause = "has no config.json" if Path(source).is_dir() else "does not exist"
        raise SetupError(f"The directory {source} {cause}. Name a model directory or hub id.")
    from omlx_lite.storage.download import download_repository  # slow to import

    download_repository(source, require_manifest(source, timeout, is_head))
    if (directory := find_local_directory(source, is_head)) is None:
        raise SetupError(f"{source} lacks a tokenizer or a weight file. Name another checkpoint.")
    return directory


def _compute_file_digest(path: Path, data_directory: Path | None) -> bytes:
    identity, memo_path = get_file_identity(path).encode(errors="surrogateescape"), None
    if data_directory and time.time_ns() - path.stat().st_ctime_ns > MIN_FILE_AGE_NS:
        memo_path = data_directory / DIGEST_DIRECTORY / xxh3_128(bytes(path)).hexdigest()
        with contextlib.suppress(OSError):
            if (memo := memo_path.read_bytes())[16:] == identity:
                return memo[:16]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxh3_128).digest()
    if memo_path:
        with contextlib.suppress(OSError):
            memo_path.parent.mkdir(0o700, exist_ok=True)
            memo_path.touch(0o600)
            memo_path.write_bytes(digest + identity)
    return digest
