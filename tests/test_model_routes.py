"""Downloading, loading and unloading through a running server, and what it reports of them."""

import logging
import re
import time

import anthropic
import openai
import pytest

from omlx_lite.api import streaming
from omlx_lite.config import ModelConfig
from tests.fake_hub import run_fake_hub
from tests.harness import (
    assistant_message,
    generate_text,
    parse_events,
    system_message,
    user_message,
    wait_until,
)
from tests.samples import GREETING

BODIES = {
    "/v1/chat/completions": {"messages": GREETING, "max_tokens": 3},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/v1/messages": {"messages": GREETING, "max_tokens": 3},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
}


@pytest.fixture
def hub(tmp_path, monkeypatch, standin):
    with run_fake_hub(tmp_path, monkeypatch) as hub:
        hub.repositories["org/remote"] = standin(seed=1)
        yield hub


@pytest.fixture
def server(serve, hub):
    return serve(extra_models={n: ModelConfig(source=f"org/{n}") for n in ("remote", "absent")})


def get_row(server, name, route="/api/models"):
    return next(row for row in server.http.get(route).json()["models"] if row["name"] == name)


def post_action(server, action, model=None):
    return server.http.post(f"/api/models/{action}", json={"model": model})


def get_last_request(server):
    return server.http.get("/api/requests").json()["requests"][0]


def test_pull_load_and_unload_report_their_state(server, hub):
    size = wait_until(lambda: get_row(server, "remote")["size_bytes"])
    before = get_row(server, "remote")
    assert (before["state"], before["downloaded"], hub.weight_offsets) == ("unloaded", False, [])
    hub.unblocked.clear()
    assert post_action(server, "pull", "remote").status_code == 202
    wait_until(
        lambda: (get_row(server, "remote")["progress"] or {}).get("done_bytes", 0) > size / 3
    )
    row = get_row(server, "remote", "/api/stats")
    assert row["state"] == "downloading"
    assert row["progress"]["done_bytes"] < row["progress"]["total_bytes"] == size
    assert not server.http.get("/api/stats").json()["idle"]
    hub.unblocked.set()
    server.wait_until_idle()
    assert get_row(server, "remote") == before | {"downloaded": True}

    with server.block_engine():
        assert post_action(server, "load", "remote").status_code == 202
        assert get_row(server, "remote")["state"] == "loading"
    server.wait_until_idle()
    row = get_row(server, "remote")
    assert (row["state"], row["max_model_len"]) == ("loaded", before["max_model_len"])
    active_bytes = server.http.get("/api/stats").json()["memory"]["mlx_active"]
    assert post_action(server, "unload", "remote").json() == {"unloaded": ["remote"]}
    freed_bytes = active_bytes - server.http.get("/api/stats").json()["memory"]["mlx_active"]
    assert freed_bytes >= 0.9 * row["loaded_bytes"] > 0
    assert post_action(server, "unload").json() == {"unloaded": ["qwen"]}
    assert server.http.get("/api/stats").json()["memory"]["weights"] == 0


def test_actions_refuse_unconfigured_and_busy_models(server, hub):
    for action in ("pull", "load", "unload"):
        assert post_action(server, action, "org/remote").status_code == 404
    assert post_action(server, "pull").status_code == 400
    assert hub.request_paths == []
    server.record_steps(lambda scheduled: time.sleep(0.1))
    with server.open_raw_request({"messages": [user_message(generate_text(3000))]}):
        wait_until(lambda: server.context.metrics.active_records)
        assert post_action(server, "unload", "qwen").status_code == 409
    post_action(server, "load", "absent")
    assert "404" in wait_until(lambda: get_row(server, "absent")["error"])


def test_model_that_does_not_fit_is_refused_before_its_download(serve, hub, standin, tmp_path):
    directory = hub.repositories["org/large"] = tmp_path / "large"
    directory.mkdir()
    for name in ("config.json", "tokenizer_config.json"):
        (directory / name).write_bytes((standin() / name).read_bytes())
    with (directory / "model.safetensors").open("wb") as file:
        file.truncate(2**30)
    server = serve(memory=2**29, extra_models={"large": ModelConfig(source="org/large")})
    response = server.post_chat(GREETING, model="large")
    assert response.status_code == 503 and "Raise --memory" in response.text
    assert (get_row(server, "large")["max_model_len"], hub.weight_offsets) == (0, [])


@pytest.mark.parametrize("route", BODIES)
def test_stream_is_kept_alive_during_a_download(server, hub, monkeypatch, route):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    hub.unblocked.clear()
    body = BODIES[route] | {"model": "remote", "stream": True}
    with server.http.stream("POST", route, json=body, timeout=5) as response:
        lines = filter(None, response.iter_lines())
        heartbeat = "event: ping" if route == "/v1/messages" else ": keep-alive"
        assert [next(lines) for _ in range(4)].count(heartbeat) >= 2
        hub.unblocked.set()
        assert re.search(r"\[DONE\]|message_stop|response.incomplete", list(lines)[-1])
    assert get_last_request(server)["finish"] == "length"


def test_disconnect_does_not_cancel_a_download(server, hub):
    hub.unblocked.clear()
    with server.open_raw_request({"model": "remote", "messages": GREETING}):
        wait_until(lambda: hub.weight_offsets)
    wait_until(lambda: server.context.metrics.recent_records)
    hub.unblocked.set()
    server.wait_until_idle()
    assert get_row(server, "remote")["downloaded"] and hub.weight_offsets == [0]


def test_failed_download_reaches_each_client_library(server):
    options = {"model": "absent", "messages": GREETING, "max_tokens": 3}
    assert server.post_chat(GREETING, model="absent").status_code == 503
    with pytest.raises(openai.APIError, match="could not be downloaded"):
        list(server.openai.chat.completions.create(**options, stream=True))
    with pytest.raises(anthropic.APIError, match="could not be downloaded"):
        list(server.anthropic.messages.create(**options, stream=True))
    body = {"model": "absent", "input": "Hi", "stream": True}
    events = parse_events(server.http.post("/v1/responses", json=body))
    assert [event["type"] for event in events] == ["response.created", "response.failed"]
    assert "could not be downloaded" in events[1]["response"]["error"]["message"]


def test_refused_request_is_listed_and_logged_on_one_line(server, caplog):
    response = server.post_chat([user_message("secret " * 200_000)], stream=True)
    assert response.status_code == 400
    row = get_last_request(server)
    assert (row["finish"], row["status"], row["model"]) == ("refused", 400, "qwen")
    assert row["computed_tokens"] == 0 and "maximum context length" in row["error"]
    assert server.http.get("/api/stats").json()["prompt_tokens"] == 0
    server.http.get("/a%0Aforged?token=secret")
    first, second = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert first.startswith("POST /v1/chat/completions failed with 400: This model's maximum")
    assert second.startswith("GET /a\\nforged failed with 404") and "\n" not in second
    assert "secret" not in first + second


def test_cancelled_request_counts_only_the_tokens_that_were_computed(server, caplog):
    caplog.set_level(logging.INFO, "omlx_lite")
    messages = [user_message(generate_text(4000))]
    steps = server.record_steps(lambda scheduled: time.sleep(0.1))
    with server.open_raw_request({"messages": messages}):
        wait_until(lambda: steps)
    wait_until(lambda: server.context.metrics.recent_records)
    row = get_last_request(server)
    num_computed = sum(entry.num_tokens for step in steps for entry in step)
    assert 0 < row["computed_tokens"] == num_computed < row["prompt_tokens"]
    assert (row["finish"], row["status"], row["stored"]) == ("cancelled", None, "prompt only")
    assert server.http.get("/api/stats").json()["prompt_tokens"] == num_computed
    assert f"stored prompt only ({num_computed} tokens)" in caplog.text


def test_miss_names_the_message_by_its_ordinal(server):
    messages = [system_message(generate_text(300)), user_message("Hi")]
    server.send_chat_request(messages)
    messages += [assistant_message("Edited."), user_message("More")]
    miss = server.send_chat_request(messages).cache_report["miss"]
    assert (miss["message"], miss["description"]) == (2, "3rd of 4 messages (assistant)")


def test_markdown_is_rendered_without_html_or_images(server):
    text = "~~a~~ <script>b</script> ![c](http://localhost/c.png) [d](javascript:d)\n\n|e|\n|-|\n"
    html = server.http.post("/api/markdown", json={"text": text}).json()["html"]
    assert "<s>a</s>" in html and "<th>e</th>" in html
    assert not any(part in html for part in ("<script", "<img", 'href="javascript'))
    response = server.http.post("/api/markdown", json={"text": "a" * 200_001})
    assert response.status_code == 400 and "200000" in response.text


def test_openai_model_list_gives_task_and_modalities(server):
    row = server.http.get("/v1/models").json()["data"][0]
    assert (row["task"], row["input_modalities"]) == ("generate", ["text"])
