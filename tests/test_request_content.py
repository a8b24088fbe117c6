"""Everything that a client sends is rendered, replaced by a placeholder, or refused by name."""

import base64
import json
import random
import re

import pytest

from tests.harness import (
    assistant_message,
    parse_events,
    start_server,
    system_message,
    user_message,
)
from tests.samples import ANTHROPIC_TOOL, GREETING, RESPONSES_TOOL, format_xml_call

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
IMAGE_DATA = "iVBORw0KGgo" * 20
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE_DATA}"}},
    MESSAGES: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": IMAGE_DATA},
    },
    RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE_DATA}"},
}
TEXT_FILE = "data:text/plain;base64," + base64.b64encode("\ufeffcafé".encode()).decode()
DEFERRED_TOOL = {
    "name": "deploy",
    "description": "Ships it.",
    "input_schema": {},
    "defer_loading": True,
}


@pytest.fixture(scope="module")
def server(standin, tmp_path_factory):
    server = start_server(standin(), data_dir=tmp_path_factory.mktemp("data"))
    yield server
    server.stop()


def post_body(server, route, messages, **fields):
    body = {"input" if route == RESPONSES else "messages": messages, "temperature": 0}
    body |= {"max_tokens": 1, "max_output_tokens": 1, "thinking": {"type": "adaptive"}}
    return server.http.post(route, json=body | fields)


def capture_prompt(server, route, messages, **fields):
    """Return the prompt that the engine receives."""
    prompts, running = [], server.scheduler.running
    server.wait_until_idle()
    server.record_steps(
        lambda step: prompts.append(running[step[0].request_id].spec.prompt_token_ids)
    )
    response = post_body(server, route, messages, **fields)
    assert response.is_success, response.text
    return server.model.tokenizer.decode_tokens(prompts[0])


def create_tool_loop(route, call_ids, results):
    """`results` is a list of (call id, output)."""
    if route == CHAT:
        calls = [
            {"id": i, "function": {"name": "read", "arguments": json.dumps({"path": i})}}
            for i in call_ids
        ]
        outputs = [{"role": "tool", "tool_call_id": i, "content": output} for i, output in results]
        return [assistant_message(None, tool_calls=calls), *outputs]
    if route == MESSAGES:
        calls = [
            {"type": "tool_use", "id": i, "name": "read", "input": {"path": i}} for i in call_ids
        ]
        outputs = [
            {"type": "tool_result", "tool_use_id": i, "content": output} for i, output in results
        ]
        return [assistant_message(calls), user_message(outputs)]
    calls = [
        {
            "type": "function_call",
            "call_id": i,
            "name": "read",
            "arguments": json.dumps({"path": i}),
        }
        for i in call_ids
    ]
    return calls + [
        {"type": "function_call_output", "call_id": i, "output": output} for i, output in results
    ]


def list_results(prompt):
    return re.findall(r"<tool_response>\n(.*?)\n</tool_response>", prompt, re.DOTALL)


@pytest.mark.parametrize("route", IMAGES)
def test_results_are_paired_with_calls_by_id(server, route):
    rng = random.Random(route)
    for _ in range(25):
        messages, expected = list(GREETING), []
        for turn in range(rng.randint(1, 3)):
            call_ids = [f"c{turn}{index}" for index in range(rng.randint(1, 5))]
            answered_ids = rng.sample(call_ids, rng.randint(1, len(call_ids)))
            messages += create_tool_loop(
                route, call_ids, [(i, f"text of {i}") for i in answered_ids]
            )
            expected += [f"text of {i}" if i in answered_ids else "[no result]" for i in call_ids]
        assert list_results(capture_prompt(server, route, messages)) == expected


@pytest.mark.parametrize("route", IMAGES)
def test_late_and_unknown_results_are_labelled(server, route):
    messages = [*GREETING, *create_tool_loop(route, ["a", "b"], [("b", "B")])]
    messages += create_tool_loop(route, ["c"], [("a", "A"), ("x", "X"), ("c", "C")])
    assert list_results(capture_prompt(server, route, messages)) == [
        *("[no result]", "B", "C"),
        *('[result of the call read {"path": "a"}]\nA', "[result of call x]\nX"),
    ]


@pytest.mark.parametrize("route", IMAGES)
@pytest.mark.parametrize(
    "output",
    [
        {"temperature": 21},
        [{"id": 1, "text": "a"}, {"id": 2}],
        [{"type": "file", "name": "a.txt"}],
        [1, 2],
    ],
    ids=str,
)
def test_structured_tool_output_is_rendered_as_json(server, route, output):
    prompt = capture_prompt(
        server, route, [*GREETING, *create_tool_loop(route, ["a"], [("a", output)])]
    )
    assert list_results(prompt) == [json.dumps(output)]


@pytest.mark.parametrize("route", IMAGES)
def test_image_is_a_placeholder_in_a_tool_result_and_refused_from_the_user(server, route):
    messages = [*GREETING, *create_tool_loop(route, ["a"], [("a", ["Shot:", IMAGES[route]])])]
    assert list_results(capture_prompt(server, route, messages)) == ["Shot:\n\n[image omitted]"]
    assert post_body(server, route, [*messages, user_message([IMAGES[route]])]).is_success
    assert "text only" in post_body(server, route, [user_message([IMAGES[route]])]).text


def test_text_parts_are_separated_identically_in_every_protocol(server):
    parts = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34 too"}]
    messages = [
        system_message(parts),
        user_message(parts),
        assistant_message(parts),
        user_message(parts),
    ]
    (prompt,) = {capture_prompt(server, route, messages) for route in IMAGES}
    assert prompt.count("Add 12\n\n34 too") == 4
    assert capture_prompt(server, MESSAGES, messages[1:], system=parts) == prompt


@pytest.mark.parametrize(
    ("route", "part", "expected"),
    [
        (
            MESSAGES,
            {
                "type": "document",
                "title": "Log",
                "source": {"type": "text", "media_type": "text/plain", "data": "café"},
            },
            "title: Log\ncafé",
        ),
        (
            MESSAGES,
            {"type": "document", "source": {"type": "content", "content": ["a", "b"]}},
            "a\n\nb",
        ),
        (
            MESSAGES,
            {
                "type": "search_result",
                "title": "T",
                "source": "S",
                "content": [{"type": "text", "text": "C"}],
            },
            "title: T\nsource: S\nC",
        ),
        (MESSAGES, {"type": "compaction", "content": "We chose pears."}, "We chose pears."),
        (MESSAGES, {"type": "browser_state", "tabs": [{"title": "Docs"}]}, '"title": "Docs"'),
        (
            MESSAGES,
            {"type": "mcp_tool_result", "content": [IMAGES[MESSAGES]]},
            '["[image omitted]"]',
        ),
        (
            MESSAGES,
            {"type": "web_search_result", "url": "U", "encrypted_content": IMAGE_DATA},
            "[encrypted",
        ),
        (
            CHAT,
            {"type": "file", "file": {"filename": "a.txt", "file_data": TEXT_FILE}},
            "filename: a.txt\ncafé",
        ),
        (CHAT, {"type": "input_audio", "input_audio": {"data": IMAGE_DATA}}, "[file omitted]"),
        (RESPONSES, {"type": "input_file", "file_data": TEXT_FILE}, "\ncafé"),
        (RESPONSES, {"type": "from_the_future", "value": "V"}, '"value": "V"'),
    ],
)
def test_content_part_reaches_the_prompt(server, route, part, expected):
    messages = [user_message([part]), *create_tool_loop(route, ["a"], [("a", [part])])]
    prompt = capture_prompt(server, route, messages)
    assert prompt.count(expected) == 2 and IMAGE_DATA not in prompt


@pytest.mark.parametrize(
    ("route", "message", "expected"),
    [
        (MESSAGES, user_message([{"type": "tool_result", "is_error": True}]), "[tool error]"),
        (
            MESSAGES,
            assistant_message([{"type": "server_tool_use", "input": {"query": "Q"}}]),
            '"Q"',
        ),
        (MESSAGES, assistant_message([{"type": "redacted_thinking", "data": "x"}]), "[encrypted"),
        (CHAT, assistant_message(None, refusal="I cannot."), "I cannot."),
        (CHAT, user_message("Hello") | {"name": "ana"}, "ana: Hello"),
        (RESPONSES, {"type": "web_search_call", "action": {"query": "Q"}}, '"Q"'),
        (
            RESPONSES,
            {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
            '["ls"]',
        ),
        (
            RESPONSES,
            {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "O"}]},
            '"O"',
        ),
        (
            RESPONSES,
            {"type": "compaction", "encrypted_content": "x"},
            "[encrypted content omitted]",
        ),
        (RESPONSES, {"type": "current_time_reminder", "current_time": "noon"}, "noon"),
    ],
)
def test_message_or_item_reaches_the_prompt(server, route, message, expected):
    assert expected in capture_prompt(server, route, [*GREETING, message, *GREETING])


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "web_search",
        ),
        (MESSAGES, {"tools": [ANTHROPIC_TOOL, {"type": "bash_20250124", "name": "bash"}]}, "bash"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "hosted tool 'web_search'"),
        (
            RESPONSES,
            {
                "tools": [RESPONSES_TOOL, {"type": "file_search"}],
                "tool_choice": {"type": "file_search"},
            },
            "hosted",
        ),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"prompt": {"id": "a"}}, "prompt"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
    ],
)
def test_unsupported_input_is_refused_by_name(server, route, fields, name):
    response = post_body(server, route, GREETING, **fields)
    assert response.status_code == 400 and name in response.json()["error"]["message"]


def test_deferred_tool_is_defined_at_its_reference_and_preserves_the_prefix(server):
    first = capture_prompt(server, MESSAGES, GREETING, tools=[ANTHROPIC_TOOL])
    reference = [{"type": "tool_reference", "tool_name": "deploy"}]
    messages = [*GREETING, *create_tool_loop(MESSAGES, ["a"], [("a", reference)])]
    second = capture_prompt(server, MESSAGES, messages, tools=[DEFERRED_TOOL, ANTHROPIC_TOOL])
    assert second.startswith(first) and "Ships it." in list_results(second)[0]
    hosted_search = {"type": "tool_search_tool_bm25_20251119", "name": "search"}
    forced = {
        "tools": [DEFERRED_TOOL, ANTHROPIC_TOOL],
        "tool_choice": {"type": "tool", "name": "deploy"},
    }
    for fields in ({"tools": [DEFERRED_TOOL, ANTHROPIC_TOOL, hosted_search]}, forced):
        assert "Ships it." in capture_prompt(server, MESSAGES, GREETING, **fields)


def test_tool_from_a_responses_tool_search_is_defined_in_its_output(serve):
    server = serve()
    tools = [
        {"type": "tool_search", "execution": "client", "parameters": {"properties": {"q": {}}}}
    ]
    server.script_output(f"</think>{format_xml_call('tool_search', q='files')}")
    call = post_body(server, RESPONSES, GREETING, tools=tools, max_output_tokens=99).json()[
        "output"
    ][0]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"q": "files"})
    items = [
        *GREETING,
        call,
        {"type": "tool_search_output", "call_id": call["call_id"], "tools": [RESPONSES_TOOL]},
    ]
    prompt = capture_prompt(server, RESPONSES, items, tools=tools)
    assert prompt.count("read_file") == list_results(prompt)[0].count("read_file") == 1


def test_legacy_functions_are_shown_called_and_answered(server):
    functions = [{"name": "read_file", "parameters": ANTHROPIC_TOOL["input_schema"]}]
    options = {
        "messages": [user_message("USETOOL USETOOL")],
        "functions": functions,
        "max_tokens": 99,
    }
    choice = server.openai.chat.completions.create(model="qwen", temperature=0, **options).choices[
        0
    ]
    assert (choice.finish_reason, choice.message.function_call.name) == (
        "function_call",
        "read_file",
    )
    chunks = parse_events(server.post_chat(stream=True, **options))
    fragments = [
        chunk["choices"][0]["delta"].get("function_call", {}).get("arguments", "")
        for chunk in chunks
    ]
    assert "".join(fragments) == choice.message.function_call.arguments
    result = {"role": "function", "name": "read_file", "content": "Empty."}
    prompt = capture_prompt(
        server,
        CHAT,
        [*options["messages"], choice.message.model_dump(), result],
        functions=functions,
    )
    assert prompt.count("notes.txt") == 1 and list_results(prompt) == ["Empty."]


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tool_takes_and_returns_raw_text(serve, stream):
    server, patch = serve(), '*** Begin\n+ "a"\n' * 20
    server.script_output(f"</think>{format_xml_call('patch', input=patch)}")
    tool = {
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    fields = {"tools": [{"type": "custom", **tool}], "max_output_tokens": 999, "stream": stream}
    response = post_body(server, RESPONSES, GREETING, **fields)
    (call,) = (parse_events(response)[-1]["response"] if stream else response.json())["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", patch)
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done."}
    prompt = capture_prompt(server, RESPONSES, [*GREETING, call, output], **fields)
    assert "start: X" in prompt and patch in prompt and list_results(prompt) == ["Done."]
    response = server.post_chat(GREETING, tools=[{"type": "custom", "custom": tool}], stream=stream)
    message = (
        parse_events(response)[-2]["choices"][0]["delta"]
        if stream
        else response.json()["choices"][0]["message"]
    )
    assert message["tool_calls"][0]["custom"]["input"] == patch
