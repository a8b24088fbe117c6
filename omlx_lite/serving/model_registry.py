"""The configured models: opened on first use, and again when their files or entries change."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from omlx_lite.config import Config, ConfigWatcher, ModelConfig
from omlx_lite.engine.client import EngineClient
from omlx_lite.errors import RequestError, SetupError, summarize_error
from omlx_lite.model_info import ModelInfo
from omlx_lite.serving.model_catalog import download_model, read_task, refresh_manifests
from omlx_lite.serving.model_opener import ModelOpener
from omlx_lite.serving.pooling_model import PoolingModel
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.storage.model_files import ModelFiles, resolve_model_directory
from omlx_lite.types import Task

# Called with the name that the current request resolves to, and whether it must wait for it.
lookup_observer: ContextVar[Callable[[str, bool], None]] = ContextVar("lookup_observer")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelStatus:
    state: Literal["unloaded", "downloading", "loading", "loaded"]
    progress: tuple[int, int] | None  # done and total bytes
    loaded_bytes: int
    error: str | None  # of the last download or load


class ModelRegistry:
    """Slow work runs in jobs, which outlive the request that started them."""

    def __init__(self, config: Config, engine: EngineClient, data_directory: Path) -> None:
        self._watcher, self._engine = ConfigWatcher(config), engine
        self._opener = ModelOpener(engine, data_directory)
        self.opened: dict[str, ServedModel | PoolingModel] = {}
        self._infos: dict[tuple[bytes, ...], ModelInfo] = {}  # those of replaced entries too
        self._last_files: dict[str, ModelFiles] = {}  # at the last attempt to open each model
        self._jobs: dict[tuple[str, Callable[[str], object]], Future[None]] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._downloads: dict[str, tuple[int, int]] = {}
        self._errors: dict[str, str] = {}
        self._manifest_thread = threading.Thread()

    @property
    def config(self) -> Config:
        return self._watcher.get_config()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    async def get_model(self, requested_name: str | None) -> ServedModel:
        return cast(ServedModel, await self._get_model_for_task(requested_name, "generate"))

    async def get_pooling_model(self, requested_name: str | None, task: Task) -> PoolingModel:
        return cast(PoolingModel, await self._get_model_for_task(requested_name, task))

    async def _get_model_for_task(
        self, requested_name: str | None, task: Task
    ) -> ServedModel | PoolingModel:
        """Without a name, it is the default or the first other entry that has this task."""
        config = self.config
        names = (n for n in (config.default, *config.models) if self._get_task(n) == task)
        name = config.resolve_name(requested_name or next(names, None))
        self._check_task(name, config.models[name].task or task, task)  # before any download
        is_current = self._is_current(name)
        if observer := lookup_observer.get(None):
            observer(name, not is_current)
        if not is_current:
            await asyncio.wrap_future(self._start_job(name, self._update_model))
        self._check_task(name, self.opened[name].task, task)
        return self.opened[name]

    def _get_task(self, name: str) -> Task:
        model = self.opened.get(name)
        return model.task if model else read_task(self.config.models[name])

    def _check_task(self, name: str, model_task: Task, task: Task) -> None:
        if model_task != task:
            names = [n for n in self.config.models if self._get_task(n) == task]
            advice = f"Choose one of: {', '.join(names)}" if names else "Add one to models.yaml"
            message = (
                f"The task of {name} is {model_task}, and this route needs a model for {task}."
            )
            raise RequestError(f"{message} {advice}.", param="model")

    def open_model(self, name: str) -> ServedModel | PoolingModel:
        """Download, hash and inspect a model. Its weights load at the first request."""
        config = self._get_entry(name)
        self._download_model(name, config)  # the opener reports a missing head
        files = ModelFiles.from_directory(resolve_model_directory(config.source))
        model = self._opener.open_model(name, config, files)
        self._infos[tuple(model.info.weight_bytes_by_hash)] = model.info
        self._last_files[name], self.opened[name] = files, model
        log.info("Opened %s, with a context of %d tokens.", name, model.max_model_len)
        return model

    def start_pull(self, name: str) -> None:
        self._start_job(name, self._pull_model)

    def start_load(self, name: str) -> None:
        self._start_job(name, self._load_model)

    def start_manifest_refresh(self) -> None:
        if not self._manifest_thread.is_alive():
            configs = list(self.config.models.values())
            self._manifest_thread = threading.Thread(
                target=refresh_manifests, args=(configs,), daemon=True
            )
            self._manifest_thread.start()

    async def unload_models(self, name: str | None) -> list[str]:
        """Unload `name`, or every model. Return the entries that had weights in memory."""
        core, names = self._engine.core, [name] if name else list(self.config.models)
        loaded = [n for n in names if self.get_status(n).loaded_bytes]
        opened = {n: self.opened[n].info for n in names if n in self.opened}
        root_hashes = {info.root_hash for info in opened.values()}
        infos = [i for i in self._infos.copy().values() if not name or i.root_hash in root_hashes]
        used = await asyncio.wrap_future(
            self._engine.call_in_thread(lambda: [i for i in infos if not core.unload_model(i)])
        )
        busy = [n for n in names if opened.get(n) in used or self._has_job(n)]
        if busy or used:
            message = f"{', '.join(busy) or 'A model'} is in use. Retry when it is idle."
            raise RequestError(message, status=409, param="model", code="model_in_use")
        return loaded

    def get_status(self, name: str) -> ModelStatus:
        model, error = self.opened.get(name), self._errors.get(name)
        parts = (model.info, model.info.head, model.info.tower) if model else ()
        hashes = [part.root_hash for part in parts if part]
        loaded_bytes = sum(self._engine.status.weight_bytes.get(key, 0) for key in hashes)
        if download := self._downloads.get(name):
            return ModelStatus("downloading", download if any(download) else None, 0, error)
        load_progress = self._engine.core.runner.load_progress
        progress = next(filter(None, map(load_progress.get, hashes)), None)
        if progress or self._has_job(name):
            is_pull = (name, self._pull_model) in self._jobs
            return ModelStatus(
                "downloading" if is_pull else "loading", progress, loaded_bytes, error
            )
        return ModelStatus("loaded" if loaded_bytes else "unloaded", None, loaded_bytes, error)

    def _get_entry(self, name: str) -> ModelConfig:
        config = self.config  # an edit may have removed `name`
        return config.models[config.resolve_name(name)]

    def _is_current(self, name: str) -> bool:
        model = self.opened.get(name)
        if (
            not model
            or model.config != self._get_entry(name)
            or self._last_files[name].has_changed()
        ):
            return False
        # Without its files, a model works only until its weights are unloaded.
        return model.info.files == self._last_files[name] or bool(
            self.get_status(name).loaded_bytes
        )

    def _has_job(self, name: str) -> bool:
        return any(job_name == name for job_name, _ in self._jobs.copy())

    def _start_job(self, name: str, work: Callable[[str], object]) -> Future[None]:
        """Called on the event loop. Equal jobs are shared, and one model's run in turn."""
        if future := self._jobs.get((name, work)):
            return future
        job, lock = Future[None](), self._locks[name]
        job.set_running_or_notify_cancel()  # so that a disconnect cannot cancel it
        self._jobs[name, work] = job
        self._errors.pop(name, None)

        def run_job() -> None:
            try:
                with lock:
                    work(name)
            except Exception as error:
                self._errors[name] = summarize_error(error) + "."
                is_expected = isinstance(error, SetupError | RequestError)
                log.error("%s failed: %s", name, error, exc_info=not is_expected)
                self._jobs.pop((name, work)).set_exception(error)
            else:
                self._jobs.pop((name, work)).set_result(None)

        # A daemon, because shutdown must not wait for a download.
        threading.Thread(target=run_job, name=f"model {name}", daemon=True).start()
        return job

    def _update_model(self, name: str) -> None:
        if self._is_current(name):
            return
        model = self.opened.get(name)
        is_same_entry = model is not None and model.config == self._get_entry(name)
        if not (is_same_entry and self.get_status(name).loaded_bytes):
            self.open_model(name)
            return
        files = ModelFiles.from_directory(self._last_files[name].directory)
        try:
            if not files.identities:
                raise SetupError("They were deleted.")  # so that a request does not undo `rm`
            self.open_model(name)
            log.info("The files of %s have changed, so it was reopened.", name)
        except SetupError as error:  # weights that are already loaded remain usable
            self._last_files[name] = files
            log.warning("The files of %s have changed, and cannot be used: %s", name, error)

    def _pull_model(self, name: str) -> None:
        if head_error := self._download_model(name, self._get_entry(name)):
            raise SetupError(f"The MTP head is missing. {head_error}")

    def _load_model(self, name: str) -> None:
        self._update_model(name)
        info = self.opened[name].info
        self._engine.call_in_thread(lambda: self._engine.core.load_model(info)).result()

    def _download_model(self, name: str, config: ModelConfig) -> str | None:
        def set_progress(done_bytes: int, total_bytes: int) -> None:
            self._downloads[name] = (done_bytes, total_bytes)

        try:
            memory_bytes = self._engine.core.scheduler.memory.total_bytes
            return download_model(name, config, memory_bytes, set_progress)
        finally:
            self._downloads.pop(name, None)
