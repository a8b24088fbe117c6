import errno
import os
import random
import shutil
import stat
from collections import namedtuple

import pytest

from benchmarks.conversation import to_history_message
from omlx_lite.cache.block_hash import BlockHasher
from omlx_lite.cache.prefix_cache import CacheEntry, PrefixCache
from omlx_lite.engine import core
from omlx_lite.errors import SetupError
from omlx_lite.storage.disk_cache import CACHE_DIRECTORY, MIN_FREE_BYTES, DiskCache
from tests.harness import generate_text, system_message, user_message, wait_until

MESSAGES = [system_message(generate_text(500)), user_message("Hi")]


def list_cache_files(server):
    return sorted((server.data_dir / CACHE_DIRECTORY).glob("*"))


def get_cache_size(server):
    return sum(file.stat().st_size for file in list_cache_files(server))


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("qwen3_8", {}),
        ("qwen3_5_think", {}),
        ("qwen3", {"arch": "dense"}),
        ("qwen3_8", {"dtype": "bfloat16", "bits": 8}),
    ],
)
def test_restart_resumes_from_disk_cache(serve, standin, template, options):
    model_directory = standin(template, **options)
    chat = [system_message(generate_text(180)), user_message("Hi")]
    first_server, reference_server = serve(model_directory), serve(model_directory)
    first_turn = first_server.send_chat_request(chat)
    messages = [*chat, to_history_message(first_turn, "drop"), user_message("More")]
    first_server.stop()
    assert stat.S_IMODE((first_server.data_dir / CACHE_DIRECTORY).stat().st_mode) == 0o700
    files = [path for path in first_server.data_dir.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    server = serve(model_directory, data_dir=first_server.data_dir)
    completion = server.send_chat_request(messages)
    assert completion.cache_report["tier"] == "disk"
    assert completion.prompt_tokens - completion.cached_tokens < 15
    if "dtype" not in options:
        return server.assert_matches_cold_run(messages, completion)
    # bfloat16 rounding depends on the chunk sizes, so the reference server uses the same ones.
    reference_server.send_chat_request(chat)
    assert reference_server.send_chat_request(messages).output == completion.output


def test_repeated_chat_causes_no_disk_writes(serve):
    server = serve(ram_cache=0)
    completions = server.run_conversation(0, "echo", turns=6)
    assert all(completion.num_recomputed_tokens == 0 for completion in completions[1:])
    server.wait_until_idle(), server.disk.wait_for_writes()
    bytes_written = server.disk.bytes_written
    server.run_conversation(0, "echo", turns=6)
    server.stop()
    assert server.disk.bytes_written == bytes_written == get_cache_size(server)


def test_writes_are_deferred_until_idle_and_skip_superseded_snapshots(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(core, "WRITE_DELAY_SECONDS", 1000)
    server.run_conversation(0, "echo", turns=6)
    assert not list_cache_files(server)
    monkeypatch.setattr(core, "WRITE_DELAY_SECONDS", 0)
    wait_until(lambda: list_cache_files(server))
    server.stop()
    snapshots = [file for file in list_cache_files(server) if not file.name.endswith("-256.kv")]
    assert len(snapshots) <= 5


def test_disk_limit_is_shared_by_models_and_enforced_at_startup(serve, standin, tmp_path):
    for seed in (0, 1):
        server = serve(standin(seed=seed), data_dir=tmp_path, disk_cache=2**21, ram_cache=2**19)
        for index in range(5):
            server.send_chat_request([user_message(generate_text(400, index))], max_tokens=1)
        server.stop()
        assert 2**20 < get_cache_size(server) <= 2**21
    assert 0 < get_cache_size(serve(data_dir=tmp_path, disk_cache=2**19)) <= 2**19


@pytest.mark.parametrize("corruption", ["flip", "truncate", "swap", "delete"])
def test_corrupt_file_is_a_cache_miss_and_is_replaced(serve, corruption):
    first_server = serve()
    expected = first_server.send_chat_request(MESSAGES)
    first_server.stop()
    block_files = [file for file in list_cache_files(first_server) if file.name.endswith("-256.kv")]
    contents = [file.read_bytes() for file in block_files]
    (first_server.data_dir / CACHE_DIRECTORY / "foreign.kv").write_text("?")
    server = serve(data_dir=first_server.data_dir)
    for index, (file, data) in enumerate(zip(block_files, contents, strict=True)):
        corrupt_data = {
            "flip": data[:-1] + bytes([data[-1] ^ 1]),
            "truncate": data[:999],
            "swap": contents[index - 1],
        }
        if corruption in corrupt_data:
            file.write_bytes(corrupt_data[corruption])
        else:
            shutil.rmtree(file.parent, ignore_errors=True)
    completion = server.send_chat_request(MESSAGES)
    assert (completion.cached_tokens, completion.output) == (0, expected.output)
    server.stop()
    assert "foreign.kv" not in [file.name for file in list_cache_files(server)]
    server = serve(data_dir=first_server.data_dir)
    assert server.send_chat_request(MESSAGES).cached_tokens == completion.prompt_tokens - 2


def test_full_disk_or_deleted_directory_does_not_fail_requests(serve, monkeypatch):
    def raise_enospc(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    server = serve(ram_cache=0)
    expected = server.send_chat_request(MESSAGES).output
    server.wait_until_idle(), server.disk.wait_for_writes()
    shutil.rmtree(server.data_dir)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdopen", raise_enospc)
        assert [server.send_chat_request(MESSAGES).output for _ in range(2)] == [expected] * 2
        server.wait_until_idle(), server.disk.wait_for_writes()
    assert not list_cache_files(server)
    assert [server.send_chat_request(MESSAGES).cached_tokens > 0 for _ in range(2)] == [False, True]


def test_nothing_is_written_at_minimum_free_space(serve, monkeypatch):
    disk_usage = namedtuple("Usage", "free")(MIN_FREE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    server = serve()
    server.send_chat_request(MESSAGES)
    server.stop()
    assert not list_cache_files(server)


def test_second_server_on_same_data_directory_fails_to_start(serve, server):
    with pytest.raises(SetupError, match=r"Another omlx-lite server .* --data-dir"):
        serve(data_dir=server.data_dir)


def test_delete_clears_both_cache_tiers_and_the_reasoning_store(serve):
    first_server = serve()
    first_server.send_chat_request(MESSAGES)
    first_server.stop()
    server = serve(data_dir=first_server.data_dir)
    server.send_chat_request(MESSAGES)
    assert server.http.delete("/api/cache").is_success
    assert not list_cache_files(server)
    assert server.http.get("/api/cache/reasoning").json()["entries"] == []
    assert server.send_chat_request(MESSAGES).cached_tokens == 0


def test_disk_read_detects_random_corruption(tmp_path):
    rng, disk = random.Random(0), DiskCache(tmp_path)
    for index in range(300):
        key = BlockHasher(bytes(32), [index]).get_snapshot_key(1)
        disk.write_entry(key, data := rng.randbytes(rng.randrange(60)), 1)
        disk.wait_for_writes()
        assert disk.read_entry(key) == data
        (file,) = tmp_path.iterdir()
        original, offset = file.read_bytes(), rng.randrange(24 + len(data))
        flipped = original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :]
        file.write_bytes(rng.choice([original[:offset], original + b"\0", flipped]))
        assert disk.read_entry(key) is None
        disk.delete_entry(key)


def test_prefix_cache_invariants_hold_for_random_prompts():
    """Every match is a contiguous prefix of the prompt, and both tiers stay within budget."""
    rng, cache, hit_count = random.Random(0), PrefixCache(32 * 12, 56 * 20), 0
    for step in range(1, 600):
        num_runs = rng.randrange(1, 8)
        token_ids = [token_id for _ in range(num_runs) for token_id in [rng.randrange(2)] * 128]
        hasher, length = BlockHasher(bytes(32), token_ids), len(token_ids)
        match = cache.match_prefix(hasher, length, requires_snapshot=True)
        assert all(key in cache for key in match.keys)
        assert sum(key.num_tokens for key in match.keys) == match.offset <= length
        assert not match.offset or match.keys[-1].is_snapshot
        hit_count += bool(match.offset)
        keys = [*hasher.get_block_keys(length), hasher.get_snapshot_key(length)]
        cache.insert_entries([CacheEntry(key, 32, 100 * step - i) for i, key in enumerate(keys)], 0)
        assert cache.match_prefix(hasher, length, requires_snapshot=True).offset == length
        assert cache.ram.num_bytes <= 32 * 12 and cache.disk.num_bytes <= 56 * 20
    assert hit_count > 200
