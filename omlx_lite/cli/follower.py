"""`omlx-lite serve` on a rank other than 0. It serves no HTTP, and has a disk tier of its own."""

import logging
import os
import signal
from typing import NoReturn

from omlx_lite.cli.assembly import create_payload_store
from omlx_lite.config import Config, ConfigWatcher
from omlx_lite.errors import SetupError
from omlx_lite.model_sizes import get_max_scratch_bytes
from omlx_lite.ranks.group import join_group
from omlx_lite.ranks.link import RankLostError
from omlx_lite.ranks.runner import FollowerRunner
from omlx_lite.settings import Settings
from omlx_lite.storage.data_directory import RANK_DIRECTORY_PREFIX, lock_data_directory
from omlx_lite.storage.model_files import (
    ModelFiles,
    resolve_head_directory,
    resolve_model_directory,
)
from omlx_lite.worker import device

SHUTDOWN_SECONDS = 20  # a launcher signals all ranks at once, and rank 0 then writes the cache

log = logging.getLogger(__name__)


def run_follower(settings: Settings, config: Config) -> None:
    if not (group := join_group(settings.memory or device.get_default_budget())):
        raise SetupError("MLX_RANK is above 0, but MLX_HOSTFILE lists one rank.")
    data_directory, watcher = (
        settings.data_dir / f"{RANK_DIRECTORY_PREFIX}{group.rank}",
        ConfigWatcher(config),
    )

    def open_files(name: str | None, is_head: bool) -> tuple[ModelFiles, bytes]:
        config = watcher.get_config()
        if not (entry := config.models.get(name or config.default)):
            raise SetupError(f"{name} is not configured.")
        if is_head and entry.draft_model:
            files = ModelFiles.from_directory(resolve_head_directory(entry.draft_model))
        else:
            files = ModelFiles.from_directory(resolve_model_directory(entry.source))
        return files, files.compute_digest(data_directory, includes_head=is_head)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: signal.alarm(SHUTDOWN_SECONDS))
    settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
    with lock_data_directory(data_directory, "Stop it, or give this one its own --data-dir."):
        scratch_bytes = get_max_scratch_bytes(group.memory_bytes)
        store = create_payload_store(data_directory, settings.wired_limit, scratch_bytes)
        runner = FollowerRunner(store, settings.wired_limit is None, group.links)
        group.links[0].on_loss = _exit_process
        log.info("Rank %d has joined the group. Rank 0 serves HTTP.", group.rank)
        try:
            runner.follow_driver(open_files)
        except RankLostError as error:
            _exit_process(str(error))
        group.links[0].expect_close()
        runner.close()


def _exit_process(reason: str) -> NoReturn:
    log.error("Exiting, because %s.", reason)
    os._exit(1)  # the main thread may be waiting in a collective
