"""The directory that holds the disk cache and the reasoning store."""

import contextlib
import shutil
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from omlx_lite.errors import SetupError
from omlx_lite.storage.database import DATABASE_FILE, count_turns, delete_database_files
from omlx_lite.storage.disk_cache import CACHE_DIRECTORY
from omlx_lite.storage.model_files import DIGEST_DIRECTORY
from omlx_lite.units import format_size

LOCK_FILE = "lock"
RANK_DIRECTORY_PREFIX = "rank-"  # a rank other than 0 has a data directory inside this one


@contextlib.contextmanager
def lock_data_directory(directory: Path, advice: str) -> Iterator[None]:
    """The operating system releases the lock if the process is killed."""
    lock = FileLock(directory / LOCK_FILE, mode=0o600)
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise SetupError(f"Another omlx-lite server is using {directory}. {advice}") from None
    except OSError as error:
        message = f"{directory} cannot be used: {error.strerror}. Set --data-dir."
        raise SetupError(message) from error
    try:
        _exclude_from_backups(directory)
        yield
    finally:
        lock.release()


def describe_data_directory(directory: Path) -> str:
    cache_sizes = _list_file_sizes(directory, f"**/{CACHE_DIRECTORY}/*.kv")
    cache_size = format_size(sum(cache_sizes))
    database_size = format_size(sum(_list_file_sizes(directory, f"{DATABASE_FILE}*")))
    return (
        f"Directory:       {directory}\n"
        f"Disk cache:      {len(cache_sizes)} blocks and snapshots, {cache_size}\n"
        f"Reasoning store: {count_turns(directory / DATABASE_FILE)} turns, {database_size}"
    )


def erase_data_directory(directory: Path) -> None:
    with lock_data_directory(directory, "Stop it first, or send it DELETE /api/cache."):
        for name in (CACHE_DIRECTORY, DIGEST_DIRECTORY):
            if (directory / name).exists():
                shutil.rmtree(directory / name)
        delete_database_files(directory / DATABASE_FILE)
    for rank_directory in directory.glob(f"{RANK_DIRECTORY_PREFIX}*/"):
        erase_data_directory(rank_directory)


def _exclude_from_backups(directory: Path) -> None:
    """Time Machine would otherwise copy gigabytes of short-lived cache files each hour."""
    if not (tmutil := shutil.which("tmutil")):
        return
    own_names = {LOCK_FILE, CACHE_DIRECTORY, DIGEST_DIRECTORY, ".DS_Store"}
    with contextlib.suppress(OSError):
        names = {path.name for path in directory.iterdir()} - own_names
        if not all(name.startswith((DATABASE_FILE, RANK_DIRECTORY_PREFIX)) for name in names):
            directory /= CACHE_DIRECTORY  # the user's own files must stay in the backups
            directory.mkdir(0o700, exist_ok=True)
        command = [tmutil, "addexclusion", str(directory)]
        # tmutil can take several seconds.
        threading.Thread(
            target=lambda: subprocess.run(command, capture_output=True), daemon=True
        ).start()


def _list_file_sizes(directory: Path, pattern: str) -> list[int]:
    sizes = []
    for path in directory.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # a running server may have evicted it
            sizes.append(path.stat().st_size)
    return sizes
