"""A full disk, corrupt rows, deleted or replaced files: no wrong answer, no leftover text."""

import contextlib
import hashlib
import json
import logging
import os
import resource
import shutil
import sqlite3
import sys

import pytest

from benchmarks import launch
from benchmarks.conversation import send_chat_request, to_history_message
from omlx_lite.config import ModelConfig
from omlx_lite.storage import model_files
from omlx_lite.storage.database import Database
from omlx_lite.storage.response_store import ResponseStore, StoredResponse
from omlx_lite.storage.turn_store import TurnRecord, TurnStore
from tests.harness import generate_text, system_message, user_message
from tests.release.server import FIXTURE_DIRECTORY
from tests.samples import GREETING

ROUTE = "/api/cache/reasoning"


def create_follow_up(completion):
    return [*GREETING, to_history_message(completion, "drop"), user_message("More")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_reading_erasing_and_restarting_work_when_no_file_can_grow(tmp_path, standin):
    """The server's log goes to a pipe, because the limit would also apply to a log file."""
    command = [
        sys.executable,
        "-m",
        "omlx_lite",
        "serve",
        standin(),
        "--data-dir",
        tmp_path / "data",
    ]
    command += ["--reasoning-ttl", "100s", "--disk-cache", "0"]
    with launch.launch_server(command, tmp_path) as server:
        completion = send_chat_request(server.client, GREETING)
        response_id = server.client.post("/v1/responses", json={"input": "Other"}).json()["id"]
    for step in ("fill while running", "start when full"):
        prefix = ["prlimit", "--fsize=0:unlimited"] if step == "start when full" else []
        wrapper = ["bash", "-c", 'exec "$@" > >(cat >/dev/null) 2>&1', "-"]
        with launch.launch_server([*wrapper, *prefix, *command], tmp_path) as server:
            resource.prlimit(server.popen.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            client, body = server.client, {"input": "More", "previous_response_id": response_id}
            assert (
                send_chat_request(client, create_follow_up(completion)).cache_report["replayed"]
                == 1
            )
            assert client.post("/v1/responses", json=body).is_success
            if step == "start when full":
                assert client.delete("/api/cache").is_success
    assert not any(file.stat().st_size for file in (tmp_path / "data").glob("reasoning.db*"))


@pytest.mark.parametrize("column", ["tokens", "reasoning", "answer", "calls"])
@pytest.mark.parametrize("has_checksum", [True, False])
def test_corrupt_record_is_a_miss(server, caplog, column, has_checksum):
    caplog.set_level(logging.INFO, "omlx_lite")
    completion = server.send_chat_request(GREETING)
    with server.context.database.open_transaction() as connection:
        data = bytearray(
            connection.execute(f"SELECT CAST({column} AS BLOB) FROM turns").fetchone()[0]
        )
        data[{"tokens": 23, "calls": 0}.get(column, 5)] ^= 0x80
        value = "?" if column == "tokens" else "CAST(? AS TEXT)"
        connection.execute(f"UPDATE turns SET {column} = {value}", (bytes(data),))
        connection.execute("UPDATE turns SET checksum = NULL WHERE NOT ?", (has_checksum,))
    follow_up = server.send_chat_request(create_follow_up(completion))
    assert follow_up.content and follow_up.cache_report["replayed"] == 0
    assert server.http.get(ROUTE).is_success and completion.reasoning[8:30] not in caplog.text


def test_corrupt_stored_response_is_not_found(server):
    response_id = server.http.post("/v1/responses", json={"input": "Hi"}).json()["id"]
    with server.context.database.open_transaction() as connection:
        connection.execute("UPDATE responses SET items = replace(items, 'Hi', 'Ho')")
    body = {"input": "More", "previous_response_id": response_id}
    assert server.http.post("/v1/responses", json=body).status_code == 404


def test_delete_cache_leaves_no_text_on_disk_or_in_memos(server):
    (server.data_dir / "reasoning.db.damaged").write_text("old text")
    server.send_chat_request(GREETING)
    server.http.delete("/api/cache")
    assert not (server.data_dir / "reasoning.db.damaged").exists()
    assert server.model.tokenizer._memo.currsize == 0


def test_turns_are_recorded_after_the_data_directory_is_deleted(serve):
    first_server = serve()
    shutil.rmtree(first_server.data_dir)
    completion = first_server.send_chat_request(GREETING)
    first_server.stop()
    follow_up = serve(data_dir=first_server.data_dir).send_chat_request(
        create_follow_up(completion)
    )
    assert follow_up.cache_report["replayed"] == 1


def test_size_cap_deletes_the_oldest_rows_of_either_table(tmp_path):
    database = Database(tmp_path / "reasoning.db", 100, max_bytes=2**20)
    turns, responses = TurnStore(database), ResponseStore(database)
    for index in range(300):
        turns.add_record(TurnRecord(reasoning="x" * 10_000, public_id=str(index)))
    responses.add_response(StoredResponse("newest", None, [], {}), [])
    database.purge_rows()
    assert responses.get_response("newest") and not turns.find_record("0")


def test_migration_links_released_responses_to_their_turns(tmp_path):
    path = shutil.copy(FIXTURE_DIRECTORY / "data/reasoning.db", tmp_path / "reasoning.db")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        response_id, items = connection.execute("SELECT id, items FROM responses").fetchone()
    reasoning = json.loads(items)[1]["content"][0]["text"]
    database = Database(path, 100)
    turns = TurnStore(database)
    (record,) = [
        record for record in turns.list_records(None, 50, 0) if record.reasoning == reasoning
    ]
    assert ResponseStore(database).get_response(response_id)
    turns.delete_record(record.public_id)
    assert reasoning.encode() not in path.read_bytes()


def test_replaced_model_gets_its_own_weights_template_and_cache(serve, standin, tmp_path):
    directory = shutil.copytree(standin(seed=1), tmp_path / "model")
    server = serve(extra_models={"other": ModelConfig(source=str(directory))})
    messages = [system_message(generate_text(300)), *GREETING]
    server.tokenize_chat(messages, model="other")  # opens it without loading its weights
    for source in (standin("qwen3_6", seed=2), standin(seed=1)):
        for file in source.iterdir():
            shutil.copy(file, tmp_path / "new")
            (tmp_path / "new").replace(directory / file.name)
        completion = server.send_chat_request(messages, model="other")
        expected = serve(source).send_chat_request(messages)
        assert (completion.prompt_tokens, completion.output) == (
            expected.prompt_tokens,
            expected.output,
        )
    shutil.rmtree(directory)
    assert server.send_chat_request(messages, model="other").output == expected.output


def test_weights_are_hashed_once_unless_the_file_changes(standin, tmp_path, monkeypatch):
    directory, hashed_files = shutil.copytree(standin(), tmp_path / "model"), []
    file_digest, weights = hashlib.file_digest, directory / "model.safetensors"
    monkeypatch.setattr(model_files, "MIN_FILE_AGE_NS", 0)
    monkeypatch.setattr(
        hashlib, "file_digest", lambda f, d: hashed_files.append(f) or file_digest(f, d)
    )

    def compute_digest():
        return model_files.ModelFiles.from_directory(directory).compute_digest(tmp_path)

    original = compute_digest()
    assert compute_digest() == original and len(hashed_files) == 2
    stat = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_digest() != original
