"""Assembling the engine and the serving context."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

from omlx_lite.config import Config
from omlx_lite.engine.client import EngineClient
from omlx_lite.engine.commands import AddRequest, EngineEvent, Failed, FinishRequest, Paused
from omlx_lite.engine.core import EngineCore
from omlx_lite.engine.memory_budget import MemoryBudget
from omlx_lite.engine.request import EngineRequest
from omlx_lite.engine.token_budget import GpuTokenBudget, TokenBudget
from omlx_lite.errors import SetupError
from omlx_lite.ranks.group import join_group
from omlx_lite.ranks.runner import DriverRunner
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.pooling_model import PoolingModel
from omlx_lite.settings import Settings
from omlx_lite.storage.data_directory import lock_data_directory
from omlx_lite.storage.database import DATABASE_FILE, Database
from omlx_lite.storage.disk_cache import CACHE_DIRECTORY, DiskCache
from omlx_lite.types import GenerationOptions
from omlx_lite.worker import device
from omlx_lite.worker.model_runner import MlxModelRunner
from omlx_lite.worker.payload_store import PayloadStore


@contextlib.contextmanager
def open_context(settings: Settings, config: Config) -> Iterator[ServingContext]:
    """Yield a context whose default model is loaded and has run once."""
    with (
        lock_data_directory(settings.data_dir, "Stop it, or give this one its own --data-dir."),
        contextlib.closing(
            Database(settings.data_dir / DATABASE_FILE, settings.reasoning_ttl)
        ) as database,
        _run_engine(settings) as engine,
    ):
        context = ServingContext(settings, config, engine, database)
        _warm_up_model(context, config.default)
        yield context


def create_payload_store(
    data_directory: Path, wired_limit: int | None, scratch_bytes: int
) -> PayloadStore:
    device.configure_memory(wired_limit, buffer_pool_bytes=scratch_bytes // 2)
    disk = DiskCache(data_directory / CACHE_DIRECTORY)
    return PayloadStore(disk, max_pending_write_bytes=scratch_bytes // 4)


@contextlib.contextmanager
def _run_engine(settings: Settings) -> Iterator[EngineClient]:
    group = join_group(memory_bytes := settings.memory or device.get_default_budget())
    memory = MemoryBudget(group.memory_bytes if group else memory_bytes)
    store = create_payload_store(settings.data_dir, settings.wired_limit, memory.max_scratch_bytes)
    wires_weights = settings.wired_limit is None
    driver = DriverRunner(store, wires_weights, group.links) if group else None
    token_budget = GpuTokenBudget() if device.is_gpu() else TokenBudget()
    runner = driver or MlxModelRunner(store, wires_weights)
    engine = EngineClient(EngineCore(settings, memory, runner, store.disk, token_budget))
    for link in group.links if group else ():
        link.on_loss = engine.abort_process
    try:
        yield engine
    finally:
        has_failed = engine.stop_reason is not None
        engine.close()
        if driver and not has_failed:  # otherwise the followers exit with a failure too
            driver.stop_followers()


def generate_events(context: ServingContext, request: EngineRequest) -> list[EngineEvent]:
    """Run `request` to its end on the engine, without HTTP."""
    queue, events = SimpleQueue[list[EngineEvent]](), list[EngineEvent]()
    context.engine.add_request(AddRequest(request), queue.put)
    while not (events and isinstance(events[-1], Paused | Failed)):
        events += queue.get()
    context.engine.send_command(FinishRequest(request.id))
    if isinstance(event := events[-1], Failed):
        raise SetupError(f"The model does not run: {event.message}. Try `omlx-lite doctor`.")
    return events


def _warm_up_model(context: ServingContext, name: str) -> None:
    """The first passes compile kernels, which no request should wait for."""
    model = context.models.open_model(name)
    if isinstance(model, PoolingModel):
        engine, info = context.engine, model.info
        return engine.call_in_thread(lambda: engine.core.load_model(info)).result()
    params = model.create_sampling_params(GenerationOptions(), choice=0)
    num_drafts = 2 if model.info.head else 0
    request = EngineRequest(
        model.info, [0, 0, 0], 3 + num_drafts, params, num_draft_tokens=num_drafts
    )
    generate_events(context, request)
