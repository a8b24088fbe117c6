"""The model runners of a group. Every rank executes the same steps, on its own shard."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from omlx_lite.cache.operations import PersistEntry
from omlx_lite.engine.pooling import PoolRows
from omlx_lite.engine.step import (
    ClearDisk,
    LoadImage,
    LoadModel,
    Operation,
    RestoreState,
    SchedulerOutput,
)
from omlx_lite.errors import SetupError, summarize_error
from omlx_lite.ranks.codec import decode_value, encode_value
from omlx_lite.ranks.link import Link, RankLostError
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.worker.model_runner import MlxModelRunner
from omlx_lite.worker.payload_store import PayloadStore

# These read or erase files, which each rank has for itself, so all ranks share their outcome.
_SYNCHRONIZED_OPERATIONS = LoadModel | RestoreState | LoadImage | ClearDisk


class _RankRunner(MlxModelRunner):
    def __init__(self, payload_store: PayloadStore, wires_weights: bool, links: list[Link]) -> None:
        super().__init__(payload_store, wires_weights)
        self._links, self._may_fail = links, False

    def exchange_failures(self, failures: Any) -> list[Any]:
        """Return the failures of all ranks."""
        raise NotImplementedError

    def execute_operation(self, operation: Operation) -> None:
        is_synchronized = isinstance(operation, _SYNCHRONIZED_OPERATIONS)
        self._may_fail = is_synchronized or _is_local(operation)
        super().execute_operation(operation)
        self._may_fail = False
        if is_synchronized and not _is_local(operation):
            self._synchronize_failures(operation)

    def fail_requests(self, request_ids: list[int], error: Exception) -> None:
        if not self._may_fail:  # the other ranks may be waiting in a collective
            raise error
        super().fail_requests(request_ids, error)

    def _synchronize_failures(self, operation: Operation) -> None:
        output, parts = (
            self.output,
            operation.model.used_parts if isinstance(operation, LoadModel) else [],
        )
        load_errors = {p.root_hash: e for p in parts if (e := self.load_errors.get(p.root_hash))}
        own = encode_value((output.lost_keys, output.failed_restores, output.errors, load_errors))
        for failures in self.exchange_failures(own):
            lost_keys, failed_restores, errors, load_errors = decode_value(failures, {})
            output.lost_keys = list({*output.lost_keys, *lost_keys})
            output.failed_restores = list({*output.failed_restores, *failed_restores})
            output.errors |= errors
            for request_id in (*failed_restores, *errors):
                self.states.pop(request_id, None)
            for root_hash in load_errors:
                self.weights.unload_part(root_hash)
            self.load_errors |= load_errors
            output.failed_models += load_errors


class DriverRunner(_RankRunner):
    def __init__(self, payload_store: PayloadStore, wires_weights: bool, links: list[Link]) -> None:
        super().__init__(payload_store, wires_weights, links)
        self._send_message(
            "keep", [key.digest.hex() for key, *_ in payload_store.disk.scan_entries()]
        )

    def check_files(
        self, name: str | None, is_head: bool, files: ModelFiles, digest: bytes
    ) -> None:
        self._send_message("open", name, is_head, str(files.directory), digest.hex())
        for rank, error in [(link.peer_rank, link.receive_message()) for link in self._links]:
            if error:
                raise SetupError(f"On rank {rank}: {error}")

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        operations = [op for op in scheduler_output.operations if not _is_local(op)]
        if operations or scheduler_output.scheduled:
            step = encode_value((operations, scheduler_output.scheduled))
            self._send_message("step", step, self.has_unread_step)
        super().execute_model(scheduler_output)

    def exchange_failures(self, failures: Any) -> list[Any]:
        all_failures = [failures, *(link.receive_message() for link in self._links)]
        self._send_message(*all_failures)
        return all_failures

    def stop_followers(self) -> None:
        with contextlib.suppress(RankLostError):
            for link in self._links:
                link.expect_close()
            self._send_message("stop")
            for link in self._links:  # until each has written its cache
                link.receive_message()

    def _send_message(self, *message: Any) -> None:
        for link in self._links:
            link.send_message(message)


class FollowerRunner(_RankRunner):
    def follow_driver(
        self, open_files: Callable[[str | None, bool], tuple[ModelFiles, bytes]]
    ) -> None:
        """Repeat rank 0's steps. `open_files` returns an entry's files and their digest."""
        link, disk, files = self._links[0], self.payload_store.disk, dict[str, ModelFiles]()
        while True:
            match link.receive_message():
                case ["step", step, is_overlapped]:
                    if not is_overlapped:
                        self.get_output()
                    self.execute_model(SchedulerOutput(*decode_value(step, files)))
                    self.get_output()
                    self.sample_tokens({})  # rank 0 has the grammars, and its tokens count
                case ["open", name, is_head, directory, expected_digest]:
                    try:
                        own_files, digest = open_files(name, is_head)
                        if digest.hex() != expected_digest:
                            raise SetupError(
                                f"The weights in {own_files.directory} differ from rank 0's"
                            )
                    except SetupError as error:
                        link.send_message(f"{summarize_error(error)}.")
                        if not files:  # rank 0 cannot start
                            raise
                    else:
                        files[directory] = own_files
                        link.send_message(None)
                case ["keep", digests]:  # rank 0's index would never evict any other file
                    kept_digests = set(digests)
                    for key, *_ in disk.scan_entries():
                        if key.digest.hex() not in kept_digests:
                            disk.delete_entry(key)
                case ["stop"]:
                    link.expect_close()
                    disk.wait_for_writes()
                    return link.send_message(None)

    def execute_operation(self, operation: Operation) -> None:
        if isinstance(operation, PersistEntry) and self.payload_store.disk.get_free_bytes() < 0:
            return
        # Rank 0 alone runs the vision tower.
        if isinstance(operation, LoadModel):
            operation = LoadModel(replace(operation.model, uses_tower=False))
        elif isinstance(operation, RestoreState):
            model = replace(operation.request.model, uses_tower=False)
            operation = replace(operation, request=replace(operation.request, model=model))
        super().execute_operation(operation)

    def exchange_failures(self, failures: Any) -> list[Any]:
        self._links[0].send_message(failures)
        return list(self._links[0].receive_message())


def _is_local(operation: Operation) -> bool:
    """Embedding and reranking models are small, so they run on rank 0 alone."""
    is_pooling_load = isinstance(operation, LoadModel) and operation.model.task != "generate"
    return is_pooling_load or isinstance(operation, PoolRows)
