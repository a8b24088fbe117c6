"""Access control, request limits and input validation."""

import copy
import json
import logging
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.routing import Route

from benchmarks.conversation import TOOLS
from omlx_lite.api.app import create_app
from omlx_lite.api.body_reader import MAX_BODY_BYTES
from omlx_lite.api.validation import MAX_MESSAGES
from omlx_lite.errors import SetupError
from omlx_lite.settings import Settings
from tests.harness import assistant_message, user_message, wait_until
from tests.samples import ANTHROPIC_TOOL, GREETING, RESPONSE_FORMAT, RESPONSES_TOOL, SCHEMA

CHAT_ROUTE, JSON_HEADERS = "/v1/chat/completions", {"content-type": "application/json"}


def test_api_key_is_required_except_for_health_and_dashboard(serve, caplog):
    caplog.set_level(logging.DEBUG, "omlx_lite")
    server = serve(api_key="sesame")
    routes = [route for route in create_app(server.context).routes if isinstance(route, Route)]
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous_client:
        endpoints = [(method, route.path) for route in routes for method in route.methods]
        public_paths = {
            path
            for method, path in [*endpoints, ("GET", "/unknown")]
            if anonymous_client.request(method, path).status_code != 401
        }
        assert public_paths == {"/", "/health"}
        assert anonymous_client.get("/static/main.js").is_success
        assert anonymous_client.get("/static/%2e%2e/settings.py").status_code == 404
        credentials = [
            {"authorization": "Bearer sesame"},
            {"x-api-key": "sesame"},
            {"x-api-key": "sesam"},
            {"x-api-key": b"\xff"},
        ]
        responses = [anonymous_client.get("/v1/models", headers=headers) for headers in credentials]
        assert [response.status_code for response in responses] == [200, 200, 401, 401]
        paths = ["/api/cache/reasoning", "/api/cache/reasoning/x", "/api/stats"]
        responses = [anonymous_client.get(path, params={"token": "sesame"}) for path in paths]
        assert [response.status_code for response in responses] == [200, 404, 401]
    server.send_chat_request([user_message("private words")])
    log_lines = [r.getMessage() for r in caplog.records if not r.name.startswith("http")]
    assert log_lines and not any("sesame" in line or "private" in line for line in log_lines)


def test_disallowed_host_origin_or_content_type_is_rejected(serve):
    server = serve()
    headers_by_option = {
        "--allow-host": {"host": "site.example"},
        "--allow-origin": {"origin": "https://site.example"},
    }
    for option, headers in headers_by_option.items():
        response = server.http.get("/v1/models", headers=headers)
        assert response.status_code == 403 and option in response.text
    assert server.http.get("/health", headers={"origin": "null"}).status_code == 403
    assert server.http.get("/health", headers={"origin": server.url}).is_success
    content = json.dumps({"messages": GREETING})
    response = server.http.post(CHAT_ROUTE, content=content, headers={"content-type": "text/plain"})
    assert response.status_code == 415
    server = serve(
        allow_hosts=("site.example",), allow_origins=("https://site.example",), api_key="k"
    )
    for headers in headers_by_option.values():
        assert server.http.get("/v1/models", headers=headers).is_success
    preflight_headers = {
        "origin": "https://site.example",
        "access-control-request-method": "POST",
        "x-api-key": "",
    }
    response = server.http.options(CHAT_ROUTE, headers=preflight_headers)
    assert response.headers["access-control-allow-origin"] == "https://site.example"


@pytest.mark.parametrize(
    "options", [{"host": "0.0.0.0"}, {"host": ""}, {"host": "::", "api_key": ""}]
)
def test_non_loopback_host_requires_api_key(tmp_path, options):
    with pytest.raises(SetupError, match="--api-key"):
        Settings(tmp_path, **options)


def test_request_can_only_select_configured_models(serve, standin):
    server = serve(aliases=["claude-*"])
    for name in ("../other", str(standin(seed=1))):
        response = server.post_chat(GREETING, model=name)
        assert response.status_code == 404
        assert "qwen" in response.json()["error"]["message"].split(":")[-1]
    assert server.post_chat(GREETING, model="claude-opus-5").json()["model"] == "qwen"


def test_custom_model_code_is_not_executed(serve, standin, tmp_path):
    model_directory, marker = shutil.copytree(standin(), tmp_path / "model"), tmp_path / "marker"
    (model_directory / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    with pytest.raises(SetupError, match="model_file"):
        serve(model_directory)
    assert not marker.exists()


def test_oversized_and_deeply_nested_requests_are_rejected(server):
    def get_status(content):
        return server.http.post(CHAT_ROUTE, content=content, headers=JSON_HEADERS).status_code

    assert get_status(b" " * (MAX_BODY_BYTES + 1)) == get_status(iter([b" " * 2**20] * 65)) == 413
    assert [get_status('{"a":' + "[" * n + "]" * n + "}") for n in (70, 100_000)] == [400, 400]
    assert get_status(json.dumps({"messages": GREETING, "a": [[]] * 2_000_000})) == 400
    assert "messages" in server.post_chat(GREETING * (MAX_MESSAGES + 1)).json()["error"]["param"]
    response = server.post_chat([user_message("word " * 4_000_000)])
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert server.model.tokenizer._memo.currsize < 10_000


def test_full_queue_returns_429(serve):
    server = serve(max_queue=2)
    with ThreadPoolExecutor(2) as pool, server.block_engine():
        admitted = [pool.submit(server.post_chat, GREETING) for _ in range(2)]
        wait_until(lambda: len(server.context.metrics.active_records) == 2)
        rejected = server.post_chat(GREETING)
        assert server.http.get("/health").is_success
    assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
    assert all(future.result().is_success for future in admitted)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop.0"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "<|im_end|>", "content": "x"}]}, "messages.0.role"),
        ({"messages": [user_message(5)]}, "messages.0.content"),
        ({"tools": [{"function": {}}]}, "tools.0.function.name"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_validation_error_names_the_invalid_parameter(server, fields, param):
    response = server.http.post(CHAT_ROUTE, json={"messages": GREETING} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_body_parser_accepts_bom_and_surrogates_and_rejects_malformed_json(server):
    def render_prompt(content):
        response = server.http.post("/tokenize", content=content, headers=JSON_HEADERS)
        return server.model.tokenizer.decode_tokens(response.json()["tokens"])

    crlf_body = '{"messages": [{"role": "user", "content": "café"}]}\r\n'.encode()
    assert "café" in render_prompt(b"\xef\xbb\xbf" + crlf_body)
    lone_surrogate_body = json.dumps({"messages": [user_message("cut \ud83d 🐢")]})
    assert "cut \ufffd 🐢" in render_prompt(lone_surrogate_body)
    for malformed_body in (b"", b"[]", b'{"messages": "caf\xe9"}', b'{"temperature": NaN}'):
        response = server.http.post(CHAT_ROUTE, content=malformed_body, headers=JSON_HEADERS)
        assert response.status_code == 400


TOOL_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SAMPLING_FIELDS = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 3,
    "seed": 1,
    "stream": False,
    "logit_bias": {"9": 1},
    "model": "qwen",
}
CHAT_FIELDS = SAMPLING_FIELDS | {
    "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"},
    "thinking_budget": 1,
    "reasoning": {"effort": "low", "toolCallId": "a"},
}
BODIES_BY_ROUTE = {
    CHAT_ROUTE: {
        **CHAT_FIELDS,
        "messages": [
            *GREETING,
            assistant_message("a", reasoning="b", tool_calls=[TOOL_CALL]),
            {"role": "tool", "content": [{"text": "c"}]},
        ],
        "tools": TOOLS,
        "tool_choice": "required",
        "response_format": RESPONSE_FORMAT,
        "stop": ["x"],
        "top_logprobs": 1,
        "n": 1,
    },
    "/v1/messages": {
        **CHAT_FIELDS,
        "messages": [
            *GREETING,
            assistant_message([{"type": "tool_use", "id": "a", "name": "f", "input": {}}]),
            user_message([{"type": "tool_result", "content": "c"}]),
        ],
        "system": "s",
        "tools": [ANTHROPIC_TOOL],
        "thinking": {"type": "enabled"},
        "output_format": {"schema": SCHEMA},
    },
    "/v1/responses": {
        **CHAT_FIELDS,
        "input": [
            *GREETING,
            {"type": "function_call", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": "c"},
        ],
        "tools": [RESPONSES_TOOL],
        "text": {"format": {"type": "json_object"}},
        "previous_response_id": None,
    },
    "/v1/completions": {
        **SAMPLING_FIELDS,
        "prompt": [[1, 2], "a"],
        "echo": True,
        "logprobs": 1,
        "min_p": 0.1,
    },
    "/tokenize": {"messages": GREETING, "prompt": None},
    "/detokenize": {"tokens": [1, 2]},
    "/api/cache/reasoning": {"toolCallId": "a", "reasoning": {"effort": "low"}},
}
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1e308,
    1e-320,
    "",
    " ",
    "\ud800",
    "\0",
    "<|im_end|>",
    "🐢",
    [],
    [None],
    [[]],
    {},
    {"a": {}},
]


@pytest.mark.parametrize("path", BODIES_BY_ROUTE)
def test_fuzzed_bodies_do_not_return_500(server, path):
    def iterate_fields(value):
        if not isinstance(value, dict | list):
            return
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_fields(value[key])

    rng, statuses = random.Random(path), set()
    for _ in range(400):
        body = copy.deepcopy(BODIES_BY_ROUTE[path])
        for container, key in rng.sample(list(iterate_fields(body)), rng.choice([1, 1, 2])):
            container[key] = copy.deepcopy(rng.choice(EDGE_CASE_VALUES))
        content = json.dumps(body | {"max_tokens": 2, "max_output_tokens": 2})
        response = server.http.post(path, content=content, headers=JSON_HEADERS)
        exchange = content, response.text
        assert response.status_code < 500 and "server_error" not in response.text, exchange
        statuses.add(response.status_code)
    assert {200, 400} <= statuses
    assert server.post_chat(GREETING, reasoning={"toolCallId": "a"}).status_code < 500
