"""The files of the disk tier: one for each entry, checksummed, written by a background thread.

A file's name is its key and its modification time is its priority, so start-up reads no contents.
"""

import contextlib
import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from omlx_lite.cache.block_hash import BlockHash, CacheKey
from omlx_lite.cache.prefix_cache import FILE_HEADER_BYTES

FORMAT_VERSION = 1
CACHE_DIRECTORY = f"kv-cache-v{FORMAT_VERSION}"
MAGIC = b"omlxkv%02d" % FORMAT_VERSION
MIN_FREE_BYTES = 2 * 2**30
_FILE_NAME = re.compile(r"([0-9a-f]{64})-([0-9a-f]{64})-(0|[1-9][0-9]{0,2})\.kv")

log = logging.getLogger(__name__)


class DiskCache:
    """Call its methods from one thread. The writer thread sees only bytes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.bytes_written = 0
        self._keys: set[CacheKey] = set()
        self._pending_writes: dict[CacheKey, bytes] = {}
        self._writer = ThreadPoolExecutor(1, "disk")

    @property
    def pending_write_bytes(self) -> int:
        return sum(map(len, self._pending_writes.copy().values()))

    def scan_entries(self) -> list[tuple[CacheKey, int, int]]:
        """Return each entry's key, bytes and priority. Deletes every other file."""
        entries = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.directory) as files:
            for file in files:
                if file.is_dir(follow_symlinks=False):
                    shutil.rmtree(file, ignore_errors=True)
                elif (match := _FILE_NAME.fullmatch(file.name)) and not file.is_symlink():
                    digest, parent = (BlockHash(bytes.fromhex(match[i])) for i in (1, 2))
                    key, stat = CacheKey(digest, parent, int(match[3])), file.stat()
                    entries.append((key, stat.st_size, stat.st_mtime_ns))
                    self._keys.add(key)
                else:
                    Path(file).unlink()
        return entries

    def get_free_bytes(self) -> int:
        """Return how much more may be written. Negative if the disk is short of free space."""
        directory = next(path for path in self.directory.parents if path.exists())
        return shutil.disk_usage(directory).free - self.pending_write_bytes - MIN_FREE_BYTES

    def write_entry(self, key: CacheKey, data: bytes, priority: int) -> None:
        self._keys.add(key)
        self._pending_writes[key] = data
        self._writer.submit(self._write_file, key, data, priority)

    def read_entry(self, key: CacheKey) -> memoryview | None:
        """Return None if the file is missing or corrupt."""
        if (pending_data := self._pending_writes.get(key)) is not None:
            return memoryview(pending_data)
        with contextlib.suppress(OSError):
            data = memoryview(self._get_path(key).read_bytes())
            if data[:FILE_HEADER_BYTES] == _create_header(key, data[FILE_HEADER_BYTES:]):
                return data[FILE_HEADER_BYTES:]
        return None

    def set_priority(self, key: CacheKey, priority: int) -> None:
        self._writer.submit(os.utime, self._get_path(key), ns=(priority, priority))

    def delete_entry(self, key: CacheKey) -> None:
        self._keys.discard(key)
        self._writer.submit(self._get_path(key).unlink, missing_ok=True)

    def find_missing_keys(self) -> list[CacheKey]:
        """Return the entries whose file was deleted externally or could not be written."""
        written_keys = self._keys - self._pending_writes.copy().keys()
        names = {path.name for path in self.directory.glob("*.kv")}
        return [key for key in written_keys if _format_file_name(key) not in names]

    def wait_for_writes(self) -> None:
        self._writer.submit(lambda: None).result()

    def clear_entries(self) -> None:
        self.wait_for_writes()
        self._keys.clear()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _write_file(self, key: CacheKey, data: bytes, priority: int) -> None:
        temporary_path = self.directory / "partial"
        try:
            for directory in (self.directory.parent, self.directory):
                directory.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_create_header(key, data), data])
            os.utime(temporary_path, ns=(priority, priority))
            temporary_path.replace(self._get_path(key))
            self.bytes_written += FILE_HEADER_BYTES + len(data)
        except OSError as error:
            log.warning("The disk cache could not be written: %s", error.strerror)
            temporary_path.unlink(missing_ok=True)
        finally:
            self._pending_writes.pop(key, None)

    def _get_path(self, key: CacheKey) -> Path:
        return self.directory / _format_file_name(key)


def _format_file_name(key: CacheKey) -> str:
    return f"{key.digest.hex()}-{key.parent.hex()}-{key.num_tokens}.kv"


def _create_header(key: CacheKey, data: bytes | memoryview) -> bytes:
    checksum = xxh3_128(key.digest)  # so that a renamed file is rejected too
    checksum.update(data)
    return MAGIC + checksum.digest()
