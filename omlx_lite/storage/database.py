"""The SQLite file that holds recorded turns and stored responses."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from omlx_lite.errors import SetupError
from omlx_lite.storage.migrations import MIGRATIONS

DATABASE_FILE = "reasoning.db"
MAX_BYTES = 2**30
_PRAGMAS = ["journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"]
# The expiry of the nth row to expire, over both tables.
_NTH_EXPIRY = """
SELECT max(expires) FROM (
    SELECT expires FROM turns UNION ALL SELECT expires FROM responses ORDER BY expires LIMIT ?
)"""

log = logging.getLogger(__name__)


class Database:
    """Usable from any thread, one transaction at a time."""

    def __init__(self, path: Path, ttl: float, max_bytes: int = MAX_BYTES) -> None:
        self.path, self.ttl, self._max_bytes = path, ttl, max_bytes
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        try:
            self._get_connection()
        except sqlite3.OperationalError as error:
            if not _is_disk_full(error):
                raise SetupError(f"{path} cannot be opened: {error}. Check --data-dir.") from error
            log.warning("%s is unavailable until its disk has free space: %s", path, error)
        except sqlite3.DatabaseError:
            log.warning("%s is corrupt. It is renamed to %s.damaged.", path, path.name)
            path.replace(path.with_name(f"{path.name}.damaged"))
            self._get_connection()

    @contextlib.contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._get_connection() as connection:
            yield connection

    def compute_expiry(self) -> float:
        return time.time() + self.ttl

    def extend_expiry(self, table: str, expiries: Iterable[tuple[Any, float]]) -> None:
        """Renew the rows with these ids and expiries. A failure leaves them readable."""
        expiry = self.compute_expiry()
        # Rewriting every row of a long conversation at each request would gain only seconds.
        updates = [(expiry, row_id) for row_id, old in expiries if expiry - old > self.ttl / 100]
        if updates:
            with (
                suppress_database_errors("extend the expiry"),
                self.open_transaction() as connection,
            ):
                connection.executemany(f"UPDATE {table} SET expires = ? WHERE id = ?", updates)

    def delete_rows(self, statements: list[str], *parameters: Any) -> int:
        """Run DELETE statements in one transaction, even on a full disk. Return the row count."""

        def execute_statements() -> int:
            with self.open_transaction() as connection:
                return sum(connection.execute(sql, parameters).rowcount for sql in statements)

        with self._lock:
            try:
                row_count = execute_statements()
            except sqlite3.OperationalError as error:
                if not _is_disk_full(error):
                    raise
                # The write-ahead log cannot grow, but overwriting pages needs no space.
                self.close()
                self._connection = self._open_connection(is_exclusive=True)
                self._connection.execute("PRAGMA journal_mode = MEMORY")
                try:
                    row_count = execute_statements()
                finally:
                    self._connection.execute("PRAGMA journal_mode = WAL")
                    self.close()
            if row_count:  # deleted text stays in the write-ahead log until this
                with suppress_database_errors("truncate the write-ahead log"):
                    self._get_connection().execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return row_count

    def get_used_bytes(self) -> int:
        with self.open_transaction() as connection:
            page_count, free_count, page_size = (
                connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
        return int((page_count - free_count) * page_size)

    def purge_rows(self) -> None:
        """Delete expired rows, then the rows closest to expiry until the size cap holds."""
        while self._delete_oldest(time.time(), 200):
            pass
        while self.get_used_bytes() > self._max_bytes and self._delete_oldest(float("inf"), 20):
            pass
        # A row that is only in the write-ahead log cannot be deleted once the disk is full.
        with self._lock:
            self._get_connection().execute("PRAGMA wal_checkpoint(PASSIVE)")

    def clear_rows(self) -> None:
        """Delete the files, which needs no free space and also removes corrupt pages."""
        with self._lock:
            self.close()
            delete_database_files(self.path)

    def close(self) -> None:
        """The next transaction reconnects."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _get_connection(self) -> sqlite3.Connection:
        if not self.path.exists():  # the data directory was deleted
            self.close()
        if self._connection is None:
            try:
                self._connection = self._open_connection(is_exclusive=False)
            except sqlite3.OperationalError as error:
                if not _is_disk_full(error):
                    raise
                self._connection = self._open_connection(is_exclusive=True)
        return self._connection

    def _open_connection(self, is_exclusive: bool) -> sqlite3.Connection:
        """An exclusive connection needs no shared-memory file, so it opens on a full disk."""
        with contextlib.suppress(OSError):  # SQLite reports the cause
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)  # SQLite gives its side files the same mode
        with contextlib.ExitStack() as on_error:
            connection = sqlite3.connect(self.path, 0.2, check_same_thread=False)
            on_error.callback(connection.close)
            # The default factory raises an error that quotes the row's text.
            connection.text_factory = lambda data: data.decode(errors="surrogateescape")
            connection.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if is_exclusive else 'NORMAL'}")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise SetupError(
                    f"{self.path} is from a newer omlx-lite. Upgrade, or set --data-dir."
                )
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
            for new_version, migrate in enumerate(MIGRATIONS[version:], version + 1):
                with connection:
                    connection.execute("BEGIN")
                    migrate(connection)
                    connection.execute(f"PRAGMA user_version = {new_version}")
            on_error.pop_all()
        return connection

    def _delete_oldest(self, max_expiry: float, row_count: int) -> int:
        """In small batches, so that requests can use the database in between."""
        with self.open_transaction() as connection:
            (expiry,) = connection.execute(_NTH_EXPIRY, (row_count,)).fetchone()
        statements = [f"DELETE FROM {table} WHERE expires <= ?" for table in ("turns", "responses")]
        return self.delete_rows(statements, min(expiry, max_expiry)) if expiry else 0


def compute_checksum(*values: str | bytes | None) -> bytes:
    checksum = xxh3_128()
    for value in values:
        checksum.update(value.encode() if isinstance(value, str) else value or b"")
        checksum.update(b"\0")
    return checksum.digest()


@contextlib.contextmanager
def suppress_database_errors(action: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        log.warning("Could not %s: %s", action, error)


def delete_database_files(path: Path) -> None:
    for file in path.parent.glob(f"{path.name}*"):
        file.unlink()


def count_turns(path: Path) -> int:
    """For a process that does not own the database."""
    if path.exists():
        with (
            suppress_database_errors("read the reasoning store"),
            contextlib.closing(sqlite3.connect(path)) as connection,
        ):
            return int(connection.execute("SELECT count(*) FROM turns").fetchone()[0])
    return 0


def _is_disk_full(error: sqlite3.OperationalError) -> bool:
    return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
