"""What release 0.1.0 exposed or stored keeps working. Its models.yaml sets every key."""

import json
import shutil

import mlx.core as mx
import pytest

from tests.release.public_names import collect_public_names
from tests.release.record import summarize_response
from tests.release.server import FIXTURE_DIRECTORY, run_server


def test_every_released_name_is_still_served(tmp_path):
    released_names = set((FIXTURE_DIRECTORY / "public_names.txt").read_text().splitlines())
    with run_server(tmp_path) as client:
        assert released_names - collect_public_names(client) == set()


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="cache keys include the device")
def test_released_data_directory_opens_whole(tmp_path):
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
    data_directory = shutil.copytree(FIXTURE_DIRECTORY / "data", tmp_path / "data")
    with run_server(data_directory) as client:
        assert client.get("/api/cache/reasoning").json()["entries"] == expected["entries"]
        for route, body, summary in expected["exchanges"]:
            assert summarize_response(client.post(route, json=body).json()) == summary
    for file in (FIXTURE_DIRECTORY / "data/kv-cache-v1").iterdir():
        assert (data_directory / "kv-cache-v1" / file.name).read_bytes() == file.read_bytes()
