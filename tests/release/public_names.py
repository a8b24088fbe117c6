"""Collects every name that a running server and its command line expose."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.release.server import read_help

# The fixture's model has random weights, so a bias limits its output to letters.
OPTIONS = {"temperature": 0, "thinking_budget": 8, "logit_bias": dict.fromkeys(range(64, 90), 50)}
SCHEMA = {
    "type": "object",
    "properties": {"room": {"enum": ["hall"]}},
    "required": ["room"],
    "additionalProperties": False,
}
GREETING = [{"role": "user", "content": "Hi"}]
PROTOCOLS = {
    "/v1/chat/completions": (
        {"messages": GREETING, "max_tokens": 30, "logprobs": True, "top_logprobs": 1}
        | {"stream_options": {"include_usage": True}},
        {"tools": [{"type": "function", "function": {"name": "lamp", "parameters": SCHEMA}}]}
        | {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400},
    ),
    "/v1/messages": (
        {"messages": GREETING, "max_tokens": 30, "thinking": {"type": "enabled"}},
        {"tools": [{"name": "lamp", "input_schema": SCHEMA}], "max_tokens": 400}
        | {"tool_choice": {"type": "tool", "name": "lamp"}},
    ),
    "/v1/responses": (
        {"input": "Hi", "max_output_tokens": 30, "top_logprobs": 1},
        {"tools": [{"type": "function", "name": "lamp", "parameters": SCHEMA}]}
        | {"tool_choice": {"type": "function", "name": "lamp"}, "max_output_tokens": 400},
    ),
    "/v1/completions": (
        {"prompt": "Hi", "logprobs": 0, "stream_options": {"include_usage": True}},
        {"echo": True},
    ),
}
COMMANDS = ["", "serve", "doctor", "connect", "cache", "cache info", "cache clear"]
ENUMERATED_KEYS = {"type", "object", "finish_reason", "stop_reason", "stored", "code", "protocol"}


def list_key_paths(value, path):
    """Yield the path of each key in `value`, with the value too where it is an enumeration."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            is_enumerated = key in ENUMERATED_KEYS and isinstance(item, str)
            yield f"{path} {key}={item}" if is_enumerated else f"{path} {key}"
            if not re.search(r"tools$|completions choices logprobs top_logprobs$", f"{path} {key}"):
                yield from list_key_paths(item, f"{path} {key}")


def collect_generation_names(client):
    for route, (plain_body, extra_fields) in PROTOCOLS.items():
        for body in (OPTIONS | plain_body, OPTIONS | plain_body | extra_fields | {"model": "json"}):
            yield from list_key_paths(client.post(route, json=body).json(), route)
            lines = client.post(route, json=body | {"stream": True}).text.splitlines()
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            yield from list_key_paths(events, f"stream {route}")
        long_text = "a" * 9000
        overflow = {"prompt": long_text, "input": long_text}
        overflow["messages"] = [{"role": "user", "content": long_text}]
        for fields in ({"model": "unknown"}, overflow):
            error = client.post(route, json=plain_body | fields).json()
            yield from list_key_paths(error, f"error {route}")


def collect_admin_names(client):
    chat = OPTIONS | {"max_tokens": 30, "messages": [{"role": "user", "content": "Edit me " * 9}]}
    answer = client.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]
    chat["messages"] += [answer | {"content": "Edited."}, *GREETING]
    posts = {
        "/v1/chat/completions": chat,
        "/v1/messages/count_tokens": {"messages": GREETING},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [1]},
        "/api/cache/reasoning": {"toolCallId": "posted", "reasoning": "Text."},
    }
    for route, body in posts.items():
        yield from list_key_paths(client.post(route, json=body).json(), route)
    endless_chat = OPTIONS | {"messages": GREETING, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=endless_chat) as response:
        lines = response.iter_lines()
        next(line for line in lines if "reasoning_content" in line)
        yield from list_key_paths(client.get("/api/stats").json(), "GET /api/stats")
    routes = ["/health", "/v1/models", "/v1/models/xml", "/api/requests", "/api/cache/reasoning"]
    for route in [*routes, "/api/cache/reasoning/posted"]:
        yield from list_key_paths(client.get(route).json(), f"GET {route}")
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            labels = [f"{k}={v}" if k == "figure" else k for k, v in sorted(sample.labels.items())]
            yield " ".join(["metric", sample.name, *labels])
    for route in ("/api/cache/reasoning/posted", "/api/cache/reasoning", "/api/cache"):
        yield from list_key_paths(client.delete(route).json(), f"DELETE {route}")


def collect_command_names():
    for command in COMMANDS:
        text = read_help(*command.split())
        names = re.findall(r"--[a-z-]+|OMLX_LITE_\w+", text)
        names += re.findall(r"claude|codex|opencode|qwen-code|\bpi\b|open-webui", text)
        yield from (f"omlx-lite {command} {name}" for name in names)


def collect_public_names(client):
    names = (collect_generation_names(client), collect_admin_names(client), collect_command_names())
    return {name for group in names for name in group}
