"""What each group of layers caches. A new kind of layer is a new spec."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from omlx_lite.cache.block_hash import BLOCK_SIZE


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    item_bytes: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


class CacheSpec(Protocol):
    @property
    def tag(self) -> bytes:
        """If not empty, an entry may lack this spec's arrays. On disk they follow the tag."""

    def get_array_specs(self, num_tokens: int) -> Sequence[ArraySpec]:
        """Return the arrays of an entry: a block, or a snapshot if it has fewer tokens."""


@dataclass(frozen=True)
class AttentionSpec:
    """The keys and values of full-attention layers. One array: Metal limits the buffer count."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: str
    item_bytes: int
    tag: bytes = b""

    def get_array_specs(self, num_tokens: int) -> Sequence[ArraySpec]:
        shape = (2 * self.num_layers, self.num_kv_heads, num_tokens, self.head_dim)
        return [ArraySpec(shape, self.dtype, self.item_bytes)]

    @property
    def dequantized_bytes(self) -> int:
        return 0


@dataclass(frozen=True)
class QuantizedAttentionSpec(AttentionSpec):
    """Keys and values as MLX's affine quantization has them: packed bits, scales and biases."""

    bits: int = 8

    @property
    def group_size(self) -> int:
        return 32 if self.head_dim % 64 else 64

    @property
    def dequantized_bytes(self) -> int:
        """Of one token in one layer."""
        return 2 * self.num_kv_heads * self.head_dim * self.item_bytes

    def get_array_specs(self, num_tokens: int) -> Sequence[ArraySpec]:
        shape = (2 * self.num_layers, self.num_kv_heads, num_tokens)
        scales = ArraySpec((*shape, self.head_dim // self.group_size), self.dtype, self.item_bytes)
        return [ArraySpec((*shape, self.head_dim * self.bits // 32), "uint32", 4), scales, scales]


def create_attention_spec(
    num_layers: int, num_kv_heads: int, head_dim: int, dtype: str, item_bytes: int, bits: int | None
) -> AttentionSpec:
    fields = (num_layers, num_kv_heads, head_dim, dtype, item_bytes)
    return QuantizedAttentionSpec(*fields, bits=bits) if bits else AttentionSpec(*fields)


@dataclass(frozen=True)
class RecurrentSpec:
    """State of fixed size that each token overwrites, so only snapshots hold it."""

    arrays: tuple[ArraySpec, ...]
    tag: bytes = b""

    def get_array_specs(self, num_tokens: int) -> Sequence[ArraySpec]:
        return self.arrays if num_tokens < BLOCK_SIZE else ()


@dataclass(frozen=True)
class DraftSpec:
    """An MTP head's keys and values and, in a snapshot, the target's last hidden state."""

    attention: AttentionSpec
    hidden_size: int
    tag: bytes  # identifies the head, so that adding or changing it invalidates no entry

    def get_array_specs(self, num_tokens: int) -> Sequence[ArraySpec]:
        states = self.attention.get_array_specs(num_tokens)
        hidden_state = states[-1]._replace(shape=(1, 1, self.hidden_size))
        return [*states, hidden_state] if num_tokens < BLOCK_SIZE else states


@dataclass(frozen=True)
class ImageSpec:
    """The vision tower's output for one image, which is an entry of its own."""

    features: ArraySpec
    tag: bytes = b""

    def get_array_specs(self, num_tokens: int) -> Sequence[ArraySpec]:
        return [self.features]


def count_entry_bytes(specs: Sequence[CacheSpec], num_tokens: int) -> int:
    return sum(array.num_bytes for spec in specs for array in spec.get_array_specs(num_tokens))
