"""What the prefix cache asks the owner of its payloads to do."""

from dataclasses import dataclass
from typing import TypeAlias

from omlx_lite.cache.block_hash import CacheKey


@dataclass(frozen=True)
class StoreEntry:
    """Copy the tokens from `start` out of a request's state, into RAM."""

    key: CacheKey
    request_id: int
    start: int


@dataclass(frozen=True)
class EvictEntry:
    """Free the copy in RAM."""

    key: CacheKey


@dataclass(frozen=True)
class PersistEntry:
    key: CacheKey
    priority: int


@dataclass(frozen=True)
class SetFilePriority:
    key: CacheKey
    priority: int


@dataclass(frozen=True)
class DeleteFile:
    key: CacheKey


CacheOperation: TypeAlias = StoreEntry | EvictEntry | PersistEntry | SetFilePriority | DeleteFile
