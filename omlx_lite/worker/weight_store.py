"""The loaded parts of each model: its weights, its MTP head and its vision tower."""

import ctypes
import gc
import logging
import sys
import time
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.errors import summarize_error
from omlx_lite.model_info import ModelInfo, PartInfo
from omlx_lite.models import loader
from omlx_lite.units import format_size
from omlx_lite.worker import device

ARRAYS_PER_EVAL = 32  # sets how often the progress of a load is updated

log = logging.getLogger(__name__)


class WeightStore:
    def __init__(self, wires_weights: bool) -> None:
        self.modules: dict[BlockHash, Any] = {}
        self.load_progress: dict[BlockHash, tuple[int, int]] = {}
        self.load_errors: dict[BlockHash, str] = {}
        self._parts: dict[BlockHash, ModelInfo | PartInfo] = {}
        self._wires_weights = wires_weights

    def load_model(self, model: ModelInfo) -> list[BlockHash]:
        """Load the missing parts. Return the parts that failed."""
        for part in model.used_parts:
            if part.root_hash not in self.modules:
                try:
                    self._load_part(model, part)
                    self.load_errors.pop(part.root_hash, None)
                except Exception as error:
                    cause = self.load_errors[part.root_hash] = summarize_error(error)
                    log.warning("%s cannot be loaded: %s", part.files.directory, cause)
                finally:
                    self.load_progress.pop(model.root_hash, None)
        failed_parts = model.weight_bytes_by_hash.keys() - self.modules.keys()
        # Decoding goes on without a head, so it is not tried again for each request.
        if model.head and model.root_hash in self.modules:
            failed_parts.discard(model.head.root_hash)
        return list(failed_parts)

    def check_loaded(self, model: ModelInfo) -> None:
        for part in model.used_parts:
            if part is not model.head and part.root_hash not in self.modules:
                raise ValueError(self.load_errors[part.root_hash])

    def unload_part(self, root_hash: BlockHash) -> None:
        if part := self._parts.pop(root_hash, None):
            del self.modules[root_hash]
            gc.collect()
            self._update_memory()
            log.info("Unloaded %s of %s.", format_size(part.weight_bytes), part.files.directory)

    def _load_part(self, model: ModelInfo, part: ModelInfo | PartInfo) -> None:
        start_time, num_bytes = time.monotonic(), 0
        self.load_progress[model.root_hash] = 0, part.weight_bytes
        module = loader.open_part(model, part, self.modules.get(model.root_hash))
        arrays: list[Any] = list(dict(tree_flatten(module.parameters())).values())
        for start in range(0, len(arrays), ARRAYS_PER_EVAL):
            mx.eval(batch := arrays[start : start + ARRAYS_PER_EVAL])
            num_bytes += sum(array.nbytes for array in batch)
            self.load_progress[model.root_hash] = num_bytes, part.weight_bytes
        part.files.check_unchanged()  # the cache keys assume the weights that were hashed
        self.modules[part.root_hash], self._parts[part.root_hash] = module, part
        self._update_memory()
        size, seconds = format_size(part.weight_bytes), time.monotonic() - start_time
        log.info("Loaded %s of %s in %.1f s.", size, part.files.directory, seconds)

    def _update_memory(self) -> None:
        mx.clear_cache()
        if sys.platform == "linux":  # glibc keeps freed memory in its arenas
            ctypes.CDLL(None).malloc_trim(0)
        if self._wires_weights:
            device.wire_memory(sum(part.weight_bytes for part in self._parts.values()))
