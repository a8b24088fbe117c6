"""The arrays of cache entries, in RAM and through the disk tier."""

import logging
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from omlx_lite.cache.block_hash import CacheKey
from omlx_lite.cache.spec import ArraySpec, CacheSpec, ImageSpec
from omlx_lite.models.layer_cache import get_dtype
from omlx_lite.models.request_cache import RequestCache
from omlx_lite.storage.disk_cache import DiskCache

Payload = dict[CacheSpec, list[mx.array]]
_ENTRIES_PER_EVAL = 16

log = logging.getLogger(__name__)


class LostEntriesError(Exception):
    def __init__(self, keys: list[CacheKey]) -> None:
        self.keys = keys


class PayloadStore:
    def __init__(self, disk: DiskCache, max_pending_write_bytes: int) -> None:
        self.disk, self._max_pending_write_bytes = disk, max_pending_write_bytes
        self.payloads: dict[CacheKey, Payload] = {}

    def store_entry(self, key: CacheKey, cache: RequestCache, start: int) -> None:
        arrays = [group.export_arrays(start, start + key.num_tokens) for group in cache.groups]
        # An unevaluated slice would make the next update copy the request's whole buffer.
        mx.eval(arrays)
        self.payloads[key] = dict(zip(cache.specs, arrays, strict=True))

    def load_image(self, key: CacheKey, spec: ImageSpec) -> mx.array:
        if (payload := self.payloads.get(key) or self._read_payload(key, [spec])) is None:
            raise LostEntriesError([key])
        return payload[spec][0]

    def persist_entry(self, key: CacheKey, priority: int) -> None:
        if self.disk.pending_write_bytes > self._max_pending_write_bytes:
            self.disk.wait_for_writes()
        parts: list[bytes | memoryview] = []
        for spec, arrays in self.payloads[key].items():
            parts += [spec.tag] if arrays else []
            parts += [np.asarray(a.reshape(-1).view(mx.uint8)).data for a in arrays if a.size]
        self.disk.write_entry(key, b"".join(parts), priority)

    def load_entries(self, keys: Sequence[CacheKey], cache: RequestCache, start: int) -> None:
        """Import consecutive entries into `cache`, from the offset `start`."""
        for index, key in enumerate(keys):
            if (payload := self.payloads.get(key) or self._read_payload(key, cache.specs)) is None:
                log.warning("A cache file is corrupt or missing; its tokens will be recomputed.")
                # Corruption seldom stops at one file, and a bad one must go to be rewritten.
                lost_keys = [
                    k
                    for k in keys[index:]
                    if k not in self.payloads and self.disk.read_entry(k) is None
                ]
                missing_keys = [k for k in self.disk.find_missing_keys() if k not in self.payloads]
                raise LostEntriesError([key, *lost_keys, *missing_keys])
            for spec, group in zip(cache.specs, cache.groups, strict=True):
                group.import_arrays(start, start + key.num_tokens, payload.get(spec, ()))
            start += key.num_tokens
            if index % _ENTRIES_PER_EVAL == _ENTRIES_PER_EVAL - 1:  # frees what was read from disk
                mx.eval(cache.get_arrays())

    def _read_payload(self, key: CacheKey, specs: Sequence[CacheSpec]) -> Payload | None:
        if (data := self.disk.read_entry(key)) is None:
            return None
        payload: Payload = {}
        for spec in specs:
            if data[: len(spec.tag)] != spec.tag:
                break
            payload[spec], data = [], data[len(spec.tag) :]
            for array_spec in spec.get_array_specs(key.num_tokens):
                payload[spec].append(_decode_array(data[: array_spec.num_bytes], array_spec))
                data = data[array_spec.num_bytes :]
        return payload


def _decode_array(data: memoryview, spec: ArraySpec) -> mx.array:
    dtype = get_dtype(spec.dtype)
    flat = mx.array(np.frombuffer(data, np.uint8)).view(dtype) if data else mx.zeros(0, dtype)
    return flat.reshape(spec.shape)
