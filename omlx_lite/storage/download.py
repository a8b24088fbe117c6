"""Downloading into the hub's cache. huggingface_hub discards a partial file; this resumes it."""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock
from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from omlx_lite.errors import SetupError
from omlx_lite.storage.hub_cache import count_repository_bytes, get_repository_directory
from omlx_lite.storage.manifest import TARGET_WEIGHTS, Manifest, describe_hub_error
from omlx_lite.units import format_size

READ_TIMEOUT_SECONDS = 30
LOG_INTERVAL_SECONDS = 10

log = logging.getLogger(__name__)


def download_repository(
    hub_id: str, manifest: Manifest, on_progress: Callable[[int], object] = lambda num_bytes: None
) -> None:
    """`on_progress` receives the number of bytes on disk. Without a terminal, they are logged."""
    total_bytes, completed_bytes, log_time = manifest.count_bytes(), 0, time.monotonic()
    # The weights come last, so that a snapshot that has them has every file.
    names = sorted(manifest.file_sizes, key=lambda name: fnmatchcase(name, TARGET_WEIGHTS))
    try:
        _check_disk_space(hub_id, total_bytes)
        log.info("Downloading %s (%s).", hub_id, format_size(total_bytes))
        with tqdm(
            total=total_bytes, unit="B", unit_scale=True, unit_divisor=1024, disable=None
        ) as bar:
            for name in names:
                for file_bytes in _download_file(hub_id, name, manifest.file_sizes[name]):
                    on_progress(done_bytes := completed_bytes + file_bytes)
                    bar.update(done_bytes - bar.n)
                    if bar.disable and time.monotonic() - log_time > LOG_INTERVAL_SECONDS:
                        log_time = time.monotonic()
                        log.info("%s: %.0f%% downloaded.", hub_id, 100 * done_bytes / total_bytes)
                completed_bytes += manifest.file_sizes[name]
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"{hub_id} could not be downloaded: {describe_hub_error(error)}. Retry to resume."
        ) from error
    log.info("Downloaded %s.", hub_id)


def _check_disk_space(hub_id: str, total_bytes: int) -> None:
    cache_directory = get_repository_directory(hub_id).parent
    cache_directory.mkdir(parents=True, exist_ok=True)
    missing_bytes = total_bytes - count_repository_bytes(hub_id)
    if missing_bytes > (free_bytes := shutil.disk_usage(cache_directory).free):
        raise SetupError(
            f"{hub_id} needs {format_size(missing_bytes)} in {cache_directory}, which has "
            f"{format_size(free_bytes)} free. Delete files, or set HF_HOME to another disk."
        )


def _download_file(hub_id: str, name: str, size: int) -> Iterator[int]:
    """Yield the number of bytes on disk, as it grows."""
    url, repository = hf_hub_url(hub_id, name), get_repository_directory(hub_id)
    etag = get_hf_file_metadata(url, timeout=READ_TIMEOUT_SECONDS).etag or ""
    if not re.fullmatch(r"[\w-]+", etag):
        raise ValueError(f"{name} has an invalid ETag")
    blob = repository / "blobs" / etag
    partial = blob.with_suffix(".incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(repository.parent / ".locks" / repository.name / f"{etag}.lock"):  # the library's
        if not blob.exists():
            partial.touch()
            while (offset := partial.stat().st_size) < size:
                yield offset
                try:
                    yield from _append_range(url, partial, offset)
                except Exception:
                    if partial.stat().st_size <= offset:  # retry only while there is progress
                        raise
                if partial.stat().st_size <= offset:
                    raise ValueError(f"the hub sent {offset} of the {size} bytes of {name}")
            if not _is_intact(partial, size, etag):
                partial.unlink()
                raise ValueError(f"{name} does not match its checksum, and was discarded")
            partial.replace(blob)
    hf_hub_download(hub_id, name)  # finds the blob, and links it into the snapshot
    yield size


def _append_range(url: str, path: Path, offset: int) -> Iterator[int]:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET", url, headers=headers, timeout=READ_TIMEOUT_SECONDS, follow_redirects=True
    ) as response:
        is_range = response.raise_for_status().status_code == 206  # a mirror may ignore Range
        with path.open("ab" if is_range else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                yield file.tell()


def _is_intact(path: Path, size: int, etag: str) -> bool:
    """The ETag of a large file is its SHA-256."""
    with path.open("rb") as file:
        return path.stat().st_size == size and (
            len(etag) != 64 or hashlib.file_digest(file, "sha256").hexdigest() == etag
        )
