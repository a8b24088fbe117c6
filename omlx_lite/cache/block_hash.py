"""Cache keys: a hash chain over a sequence's token ids."""

from array import array
from hashlib import sha256
from typing import NamedTuple, NewType

BLOCK_SIZE = 256

BlockHash = NewType("BlockHash", bytes)


class CacheKey(NamedTuple):
    """A full block, or a snapshot `num_tokens` tokens past its parent block."""

    digest: BlockHash
    parent: BlockHash
    num_tokens: int

    @property
    def is_snapshot(self) -> bool:
        return self.num_tokens < BLOCK_SIZE


class BlockHasher:
    """The keys of one token list, which may be appended to. Each block is hashed once."""

    def __init__(self, root: BlockHash, token_ids: list[int]) -> None:
        self._root, self._token_ids = root, token_ids
        self._block_keys: list[CacheKey] = []

    def get_block_keys(self, offset: int) -> list[CacheKey]:
        """Return the keys of the full blocks before `offset`."""
        self.get_parent_hash(offset)
        return self._block_keys[: offset // BLOCK_SIZE]

    def get_snapshot_key(self, offset: int) -> CacheKey:
        return self._compute_key(offset - offset % BLOCK_SIZE, offset)

    def get_parent_hash(self, offset: int) -> BlockHash:
        """Return the hash of the last full block before `offset`."""
        for index in range(len(self._block_keys), num_blocks := offset // BLOCK_SIZE):
            self._block_keys.append(self._compute_key(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE))
        return self._block_keys[num_blocks - 1].digest if num_blocks else self._root

    def _compute_key(self, start: int, end: int) -> CacheKey:
        parent = self.get_parent_hash(start)
        digest = sha256(parent + array("I", self._token_ids[start:end]).tobytes()).digest()
        return CacheKey(BlockHash(digest), parent, end - start)
