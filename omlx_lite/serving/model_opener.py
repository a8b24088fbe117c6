"""From an entry of models.yaml and its files to a model that requests can use."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from omlx_lite.config import ModelConfig
from omlx_lite.engine.client import EngineClient
from omlx_lite.errors import SetupError
from omlx_lite.model_info import ModelInfo
from omlx_lite.model_sizes import MIN_CONTEXT_WITH_HEAD
from omlx_lite.serving.pooling_model import PoolingModel
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.storage.model_files import (
    ModelFiles,
    resolve_head_directory,
)
from omlx_lite.storage.pooling_config import infer_directory_task

T = TypeVar("T")
log = logging.getLogger(__name__)


class ModelOpener:
    def __init__(self, engine: EngineClient, data_directory: Path) -> None:
        self._engine, self._data_directory = engine, data_directory
        self._first_name = ""

    def open_model(
        self, name: str, config: ModelConfig, files: ModelFiles
    ) -> ServedModel | PoolingModel:
        """Hash and inspect a model. Blocks. Its weights load at the first request."""
        core = self._engine.core
        digest = files.compute_digest(self._data_directory)
        task = config.task or infer_directory_task(files.directory)
        if task == "generate":
            self._check_files(name, False, files, digest)
        info = self._call_in_engine(core.runner.inspect_model, files, digest, task)
        if task == "generate":
            model: ServedModel | PoolingModel = self._open_generator(name, config, info)
        else:
            model = PoolingModel(name, config, info, self._compute_max_model_len(config, info))
        files.check_unchanged()
        return model

    def _open_generator(self, name: str, config: ModelConfig, info: ModelInfo) -> ServedModel:
        core = self._engine.core
        info = info.with_kv_bits(config.kv_bits)
        max_model_len = self._compute_max_model_len(config, info)
        try:
            info = self._attach_head(name, config, info, min(max_model_len, MIN_CONTEXT_WITH_HEAD))
        except SetupError as error:
            head_name = config.draft_model or "in its checkpoint"
            log.warning("%s decodes without the MTP head %s. %s", name, head_name, error)
        try:
            info = self._call_in_engine(core.runner.attach_tower, info)
        except SetupError as error:
            log.warning("%s takes no images. %s", name, error)
        max_model_len = self._compute_max_model_len(config, info)
        max_len_with_images = min(max_model_len, self._count_tokens_with_images(config, info))
        return ServedModel(name, config, info, max_model_len, max_len_with_images)

    def _compute_max_model_len(self, config: ModelConfig, info: ModelInfo) -> int:
        max_model_len = self._engine.core.scheduler.memory.compute_max_model_len(info)
        return min(max_model_len, config.max_model_len or max_model_len)

    def _count_tokens_with_images(self, config: ModelConfig, info: ModelInfo) -> int:
        total_bytes = self._engine.core.scheduler.memory.total_bytes
        total_bytes -= info.tower.scratch_bytes * config.max_image_tokens if info.tower else 0
        return max(replace(info, uses_tower=True).sizes.count_fitting_tokens(total_bytes), 0)

    def _attach_head(
        self, name: str, config: ModelConfig, info: ModelInfo, min_model_len: int
    ) -> ModelInfo:
        core, files = self._engine.core, info.files
        if config.num_draft_tokens == 0:
            return info
        if config.draft_model:
            files = ModelFiles.from_directory(resolve_head_directory(config.draft_model))
        elif not self._call_in_engine(core.runner.has_head_weights, files):
            return info
        digest = files.compute_digest(self._data_directory, includes_head=True)
        self._check_files(name, True, files, digest)
        info = self._call_in_engine(core.runner.attach_head, info, files, digest)
        if info.sizes.count_fitting_tokens(core.scheduler.memory.total_bytes) < min_model_len:
            raise SetupError(f"With it, --memory holds fewer than {min_model_len} tokens.")
        return info

    def _check_files(self, name: str, is_head: bool, files: ModelFiles, digest: bytes) -> None:
        """The first model is each rank's default, which may have another name there."""
        self._first_name = self._first_name or name
        shared_name = None if name == self._first_name else name
        self._call_in_engine(
            self._engine.core.runner.check_files, shared_name, is_head, files, digest
        )

    def _call_in_engine(self, function: Callable[..., T], *arguments: object) -> T:
        return self._engine.call_in_thread(lambda: function(*arguments)).result()
