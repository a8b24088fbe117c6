"""Each cause of a cache miss, triggered through the HTTP endpoint."""

import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.conversation import TOOLS, to_history_message
from tests.harness import generate_text, system_message, user_message


def run_two_turns(server, history_mode="echo"):
    """Return five history messages plus a user message, and the number of computed tokens."""
    messages = [system_message(generate_text(60)), user_message("One")]
    for question in ("Two", "Three"):
        completion = server.send_chat_request(messages)
        messages += [to_history_message(completion, history_mode), user_message(question)]
    server.wait_until_idle()
    return messages, completion.prompt_tokens + completion.output_tokens


def assert_miss(completion, num_computed_tokens, index, *keywords):
    miss = completion.cache_report["miss"]
    assert miss["message"] == index
    assert miss["lost_tokens"] == num_computed_tokens - completion.cached_tokens
    assert all(keyword in miss["cause"] for keyword in keywords), miss


@pytest.mark.parametrize(
    ("index", "text", "cause"),
    [
        (0, "Other rules.", "system prompt"),
        (1, "Uno", "edited"),
        (2, "Mine.", "edited"),
        (3, "Dos", "edited"),
    ],
)
def test_changed_message_is_reported_as_miss_cause(server, index, text, cause):
    messages, num_computed_tokens = run_two_turns(server)
    messages[index]["content"] = text
    assert_miss(server.send_chat_request(messages), num_computed_tokens, index, cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS}, "tools"),
        ({"reasoning_effort": "low"}, "effort"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "thinking switch"),
    ],
)
def test_changed_request_option_is_reported_as_miss_cause(server, options, cause):
    messages, num_computed_tokens = run_two_turns(server)
    assert_miss(server.send_chat_request(messages, **options), num_computed_tokens, 0, cause)


@pytest.mark.parametrize(
    ("template", "settings", "keywords"),
    [
        ("qwen3_5_think", {"prefill_ahead": False}, ["template", "prefill_ahead"]),
        (
            "qwen3_8",
            {"prefill_ahead": False, "preserve_thinking": False},
            ["template", "preserve_thinking"],
        ),
        ("qwen3_8", {"cache_reasoning_output": False}, ["prompt only", "cache_reasoning_output"]),
    ],
)
def test_model_setting_is_reported_as_miss_cause(serve, standin, template, settings, keywords):
    server = serve(standin(template), **settings)
    messages, num_computed_tokens = run_two_turns(server)
    assert_miss(server.send_chat_request(messages), num_computed_tokens, 4, *keywords)


def test_dropped_reasoning_without_stored_turn_is_reported_as_miss_cause(serve):
    server = serve()
    messages, num_computed_tokens = run_two_turns(server, "drop")
    server.http.delete("/api/cache/reasoning")
    completion = server.send_chat_request(messages)
    assert_miss(completion, num_computed_tokens, 2, "dropped", "--reasoning-ttl")
    server = serve(replay_reasoning=False, prefill_ahead=False)
    messages, num_computed_tokens = run_two_turns(server, "drop")
    completion = server.send_chat_request(messages)
    assert_miss(completion, num_computed_tokens, 4, "dropped", "replay_reasoning")


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3_5_think"])
def test_eviction_is_reported_as_miss_cause(serve, standin, template):
    server = serve(standin(template), ram_cache=0, disk_cache=0)
    messages, num_computed_tokens = run_two_turns(server)
    completion = server.send_chat_request(messages)
    assert_miss(completion, num_computed_tokens, 0, "eviction", "--ram-cache")


def test_miss_is_reported_and_logged_with_the_client_message_index(server, caplog):
    caplog.set_level(logging.INFO, "omlx_lite")
    messages, num_computed_tokens = run_two_turns(server)
    messages[3]["content"] = "Dos"
    body = {
        "thinking": {"type": "adaptive"},
        "system": messages[0]["content"],
        "messages": messages[1:],
    }
    response = server.http.post("/v1/messages", json=body).json()
    lost_tokens = num_computed_tokens - response["usage"]["cache_read_input_tokens"]
    assert response["cache_report"]["miss"]["message"] == 2
    assert f"lost {lost_tokens} tokens at the 3rd of " in caplog.text


def test_new_or_repeated_conversation_is_not_reported_as_miss(server):
    messages, _ = run_two_turns(server)
    chats = [
        messages[:2],
        messages[:4],
        [messages[0], user_message("New")],
        [system_message("Other."), messages[1]],
        messages,
    ]
    assert [server.send_chat_request(chat).cache_report["miss"] for chat in chats] == [None] * 5


def test_stats_requests_and_metrics_routes_are_consistent(server):
    completions = server.run_conversation(0, "drop", turns=2)
    stats, response = server.wait_until_idle(), server.http.get("/api/requests")
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    cached_tokens = completions[1].cached_tokens
    assert stats["cached_tokens"] == metrics["omlx_lite_cached_tokens_total"] == cached_tokens
    assert stats["requests"] == metrics["omlx_lite_first_token_seconds_count"] == 2
    assert [record["cached_tokens"] for record in response.json()["requests"]] == [cached_tokens, 0]
    assert completions[0].content[:20] not in response.text
