"""The services that all requests share."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator

from omlx_lite.config import Config
from omlx_lite.engine.client import EngineClient
from omlx_lite.errors import RequestError
from omlx_lite.serving.metrics import Metrics
from omlx_lite.serving.miss_analyzer import MissAnalyzer
from omlx_lite.serving.model_registry import ModelRegistry
from omlx_lite.settings import Settings
from omlx_lite.storage.database import Database, suppress_database_errors
from omlx_lite.storage.response_store import ResponseStore
from omlx_lite.storage.turn_store import TurnStore


class ServingContext:
    def __init__(
        self, settings: Settings, config: Config, engine: EngineClient, database: Database
    ) -> None:
        self.settings, self.engine, self.database = settings, engine, database
        self.models = ModelRegistry(config, engine, settings.data_dir)
        self.turn_store, self.response_store = TurnStore(database), ResponseStore(database)
        self.metrics = Metrics()
        self.miss_analyzers: defaultdict[str, MissAnalyzer] = defaultdict(MissAnalyzer)
        self._num_requests = 0

    @contextlib.contextmanager
    def acquire_request_slot(self) -> Iterator[None]:
        """Held from before the body is read until the response has been sent."""
        self.engine.check_running()
        if self._num_requests >= self.settings.max_queue:
            message = (
                f"{self._num_requests} requests are already queued. Retry, or raise --max-queue."
            )
            raise RequestError(message, status=429, code="rate_limit_exceeded")
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1

    async def erase_conversations(self) -> None:
        await asyncio.wrap_future(self.engine.call_in_thread(self.engine.core.clear_cache))
        await asyncio.to_thread(self.database.clear_rows)
        self.miss_analyzers.clear()
        for model in list(self.models.opened.values()):
            model.clear_memos()

    async def reload_periodically(self) -> None:
        """Each request checks models.yaml too. This logs a mistake as soon as it is saved."""
        while self.models.config:
            await asyncio.sleep(1)

    async def purge_periodically(self) -> None:
        while True:
            with suppress_database_errors("delete expired turns"):
                await asyncio.to_thread(self.database.purge_rows)
            await asyncio.sleep(min(60, max(self.settings.reasoning_ttl / 2, 0.5)))
