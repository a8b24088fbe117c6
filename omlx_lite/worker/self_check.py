"""Comparing a model's logits through the cache, a batch and a rollback with mlx-lm's own."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from omlx_lite.cache.block_hash import BLOCK_SIZE, BlockHasher
from omlx_lite.model_info import ModelInfo
from omlx_lite.models.forward_batch import ForwardGroup
from omlx_lite.models.loader import create_adapter, load_weights
from omlx_lite.models.request_cache import RequestCache
from omlx_lite.storage.disk_cache import DiskCache
from omlx_lite.worker.payload_store import PayloadStore

# For the root-mean-square difference, relative to the standard deviation of the logits. Rounding
# depends on the shape of a pass, and accumulates over the layers.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
PREFIX_LENGTH, SUFFIX_LENGTH = BLOCK_SIZE + 37, 8


@dataclass(frozen=True)
class CheckResult:
    name: str
    error: float
    tolerance: float

    @property
    def has_passed(self) -> bool:
        return self.error <= self.tolerance  # False for NaN


def run_checks(info: ModelInfo, sample_token_ids: list[int]) -> Iterator[CheckResult]:
    """`sample_token_ids` is a sample of prose, which is repeated as needed."""
    token_ids = (sample_token_ids * PREFIX_LENGTH)[: PREFIX_LENGTH + SUFFIX_LENGTH]
    prefix, suffix = token_ids[:PREFIX_LENGTH], token_ids[PREFIX_LENGTH:]
    model = load_weights(info.files)
    adapter, tolerance = create_adapter(model), TOLERANCES[info.attention_spec.dtype]
    cold_logits = model(mx.array([token_ids]), cache=make_prompt_cache(model))[0, PREFIX_LENGTH:]

    def compute_logits(caches: Sequence[RequestCache], row: list[int]) -> mx.array:
        token_ids, groups = mx.array([row] * len(caches)), [cache.groups for cache in caches]
        group = ForwardGroup(token_ids, groups, min(len(row), SUFFIX_LENGTH))
        logits = adapter.compute_logits(adapter.compute_hidden_states([group])[0])[0]
        mx.eval(logits, [cache.get_arrays() for cache in caches])
        return logits

    def create_cache(row: list[int]) -> RequestCache:
        compute_logits([cache := RequestCache(info.cache_specs)], row)
        return cache

    def compare_with_cold(name: str, logits: mx.array) -> CheckResult:
        return CheckResult(name, _compute_error(logits, cold_logits[-len(logits) :]), tolerance)

    with tempfile.TemporaryDirectory() as directory:
        store, cache = PayloadStore(DiskCache(Path(directory, "cache")), 0), create_cache(prefix)
        hasher = BlockHasher(info.root_hash, prefix)
        keys = [*hasher.get_block_keys(PREFIX_LENGTH), hasher.get_snapshot_key(PREFIX_LENGTH)]
        for index, key in enumerate(keys):
            store.store_entry(key, cache, index * BLOCK_SIZE)
            store.persist_entry(key, 0)
        store.disk.wait_for_writes()
        unstored_logits = compute_logits([cache], suffix)
        yield compare_with_cold("in two passes, against one", unstored_logits)
        for tier in ("ram", "disk"):
            store.load_entries(keys, warm_cache := RequestCache(info.cache_specs), 0)
            logits = compute_logits([warm_cache], suffix)
            yield compare_with_cold(f"warm from {tier}, against cold", logits)
            # The same passes on the same values, so even a small difference is corruption.
            error = _compute_error(logits, unstored_logits)
            yield CheckResult(f"warm from {tier}, against never stored", error, 1e-5)
            store.payloads.clear()
    for kind, length in (("ragged", PREFIX_LENGTH - BLOCK_SIZE - 1), ("padded", PREFIX_LENGTH + 5)):
        caches = [create_cache(prefix), create_cache(random.Random(0).sample(token_ids, length))]
        logits = mx.concatenate([compute_logits(caches, [token_id]) for token_id in suffix])
        yield compare_with_cold(f"in a {kind} batch, against alone", logits)
    if info.max_rollback_tokens:
        cache.rollback_to(PREFIX_LENGTH + 3)
        yield compare_with_cold(
            "after a rollback, against cold", compute_logits([cache], suffix[3:])
        )


def _compute_error(logits: mx.array, reference: mx.array) -> float:
    logits, reference = logits.astype(mx.float32), reference.astype(mx.float32)
    return float(mx.sqrt(mx.mean(mx.square(logits - reference))) / mx.std(reference))
