"""The sizes and limits of a model, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.cache.spec import (
    ArraySpec,
    AttentionSpec,
    CacheSpec,
    ImageSpec,
    QuantizedAttentionSpec,
    count_entry_bytes,
)
from omlx_lite.images import ImageSpan
from omlx_lite.model_sizes import ModelSizes
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.types import Task


@dataclass(frozen=True)
class PartInfo:
    """An MTP head or a vision tower, which is loaded apart from the model that it belongs to."""

    root_hash: BlockHash
    files: ModelFiles
    weight_bytes: int


@dataclass(frozen=True)
class TowerInfo(PartInfo):
    num_blocks: int
    scratch_bytes: int  # for each token of the image that is being encoded
    token_features: ArraySpec  # its output for one token
    pad_token_id: int
    mrope_sections: tuple[int, ...]

    def get_feature_spec(self, num_tokens: int) -> ImageSpec:
        features = self.token_features
        return ImageSpec(features._replace(shape=(num_tokens, *features.shape)))


@dataclass(frozen=True)
class ModelInfo:
    root_hash: BlockHash  # identifies the weights and the numerics
    files: ModelFiles
    weight_bytes: int
    cache_specs: tuple[CacheSpec, ...]
    vocab_size: int
    num_attention_heads: int
    max_position_embeddings: int
    max_rollback_tokens: int  # in a longer step, recurrent state cannot be rolled back
    has_fused_attention: bool = False  # which needs no memory for scores
    activation_bytes: int = 0  # for each token of a chunk
    head: PartInfo | None = None
    tower: TowerInfo | None = None
    uses_tower: bool = False  # True only in a request that has images
    task: Task = "generate"
    output_size: int = 0  # of an embedding

    @property
    def used_parts(self) -> list["ModelInfo | PartInfo"]:
        return [part for part in (self, self.head, self.tower if self.uses_tower else None) if part]

    @cached_property
    def weight_bytes_by_hash(self) -> dict[BlockHash, int]:
        return {part.root_hash: part.weight_bytes for part in self.used_parts}

    @cached_property
    def sizes(self) -> ModelSizes:
        snapshot_bytes = count_entry_bytes(self.cache_specs, 0)
        return ModelSizes(
            sum(self.weight_bytes_by_hash.values()),
            count_entry_bytes(self.cache_specs, 1) - snapshot_bytes,
            snapshot_bytes,
            self.activation_bytes,
            logits_bytes=8 * self.vocab_size * (self.task == "generate"),
            score_bytes=0 if self.has_fused_attention else 8 * self.num_attention_heads,
            dequantized_bytes=self.attention_spec.dequantized_bytes if self.cache_specs else 0,
        )

    @property
    def attention_spec(self) -> AttentionSpec:
        return next(spec for spec in self.cache_specs if isinstance(spec, AttentionSpec))

    @cached_property
    def kv_bits(self) -> int | None:
        specs = self.cache_specs
        return next((s.bits for s in specs if isinstance(s, QuantizedAttentionSpec)), None)

    @property
    def requires_snapshot(self) -> bool:
        return self.sizes.snapshot_bytes > 0

    def with_kv_bits(self, bits: int | None) -> "ModelInfo":
        """Call it before a head is attached, whose keys and values then have these bits too."""
        spec = QuantizedAttentionSpec(**vars(self.attention_spec), bits=bits) if bits else None
        return replace(self, cache_specs=(spec, *self.cache_specs[1:])) if spec else self

    def replace_image_ids(self, token_ids: Sequence[int], spans: Sequence[ImageSpan]) -> list[int]:
        """Return `token_ids` with the pad token, which is in the vocabulary, for each image."""
        token_ids = list(token_ids)
        for span in spans:
            assert self.tower
            token_ids[span.start : span.end] = [self.tower.pad_token_id] * span.image.num_tokens
        return token_ids

    def compute_cache_root(self, cache_salt: str) -> BlockHash:
        """Covers all that determines cached values, apart from the tokens."""
        if not (self.kv_bits or cache_salt):
            return self.root_hash
        salt = f"{self.kv_bits} {cache_salt}".encode()
        return BlockHash(sha256(self.root_hash + salt).digest())
