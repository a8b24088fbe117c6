"""Grammars: response formats, and strict, forced and restricted tool calls."""

import datetime
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from benchmarks.conversation import TOOLS, to_history_message
from tests.harness import (
    generate_text,
    request_both_modes,
    start_server,
    system_message,
    tool_message,
    user_message,
)
from tests.samples import GREETING, RESPONSE_FORMAT, SCHEMA, format_xml_call

UNTHINKING = {"reasoning_effort": "none", "max_tokens": 600}
PAINT = {
    "$ref": "#/$defs/paint",
    "$defs": {
        "paint": {
            "type": "object",
            "properties": {
                "note": {"type": "string"},
                "zone": {"enum": ["hall", "attic"]},
                "coats": {"type": "integer", "minimum": 1, "maximum": 3},
                "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
                "colors": {
                    "type": "array",
                    "items": {"enum": ["red"]},
                    "maxItems": 2,
                    "uniqueItems": True,
                },
                "matte": {"type": ["boolean", "null"]},
            },
            "required": ["zone", "coats"],
            "additionalProperties": False,
        }
    },
}


class Record(BaseModel):
    tags: Annotated[set[Literal["a"]], Field(max_length=1)]
    path: Annotated[Path, Field(json_schema_extra={"maxLength": 5})]
    counts: Annotated[dict[Literal["x"], bool], Field(max_length=1)]
    day: datetime.date
    id: uuid.UUID


@pytest.fixture(scope="module", params=["qwen3_8", "qwen3"], ids=["xml", "json"])
def module_server(request, standin, tmp_path_factory):
    server = start_server(standin(request.param), data_dir=tmp_path_factory.mktemp("data"))
    yield server
    server.stop()


@pytest.fixture
def server(module_server):
    module_server.script_output()
    return module_server


def create_tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def create_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def format_call(server, name, **arguments):
    if server.model.template.uses_xml_calls:
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        return format_xml_call(name, **texts)
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def get_arguments(completion):
    return [json.loads(call["function"]["arguments"]) for call in completion.tool_calls]


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {}])
def test_valid_call_passes_the_grammar_unchanged(server, options):
    note = '\t"raw" \\ </parameter> text\n</parameter>\n' + generate_text(60) + "\n"
    arguments = {
        "note": note,
        "zone": "attic",
        "coats": 2,
        "zip": "90210",
        "colors": ["red"],
        "matte": None,
    }
    server.script_output(format_call(server, "paint", **arguments))
    completion = request_both_modes(
        server, tools=[create_tool("paint", PAINT, strict=True)], **UNTHINKING | options
    )
    assert get_arguments(completion) == [arguments]


def test_xml_parameters_may_come_in_any_order(serve):
    server = serve()
    arguments = {"coats": 3, "matte": True, "zone": "hall", "note": "Last."}
    text = format_xml_call("paint", **arguments).replace("Last.\n</parameter>", "Last.")
    server.script_output(text)
    completion = server.send_chat_request(
        GREETING, tools=[create_tool("paint", PAINT, strict=True)], **UNTHINKING
    )
    assert get_arguments(completion) == [arguments]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("strict", [False, True])
def test_strict_or_forced_call_follows_its_schema(server, strict, seed):
    schema = json.loads(json.dumps(PAINT))
    schema["$defs"]["paint"]["properties"]["note"]["maxLength"] = 3
    options = {"temperature": 2, "seed": seed} | ({} if strict else {"tool_choice": "required"})
    server.script_output(format_call(server, "paint", zone="cellar", coats=7, extra=1))
    tools = [create_tool("paint", schema, strict=strict)]
    completion = server.send_chat_request(
        GREETING, tools=tools, parallel_tool_calls=False, **UNTHINKING | options
    )
    (arguments,) = get_arguments(completion)
    jsonschema.validate(arguments | {"colors": []}, schema)


@pytest.mark.parametrize("parameters", [None, {"type": "object", "properties": {}}])
def test_forced_tool_without_parameters_ends_at_once(server, parameters):
    tools = [create_tool("lamp", parameters), *TOOLS]
    completion = request_both_modes(
        server, tools=tools, tool_choice=create_tool("lamp"), max_tokens=200
    )
    assert (completion.finish_reason, get_arguments(completion)) == ("tool_calls", [{}])


def test_strict_tool_leaves_text_and_other_tools_unconstrained(server):
    tools = [create_tool("paint", PAINT, strict=True), create_tool("lamp", {"type": "object"})]
    server.assert_matches_cold_run(
        GREETING, server.send_chat_request(GREETING, tools=tools), tools=tools
    )
    server.script_output(f"Lighting.\n{format_call(server, 'lamp', anything=[1])}")
    completion = server.send_chat_request(GREETING, tools=tools, **UNTHINKING)
    assert (completion.content, get_arguments(completion)) == ("Lighting.", [{"anything": [1]}])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_restricts_calls_and_preserves_the_prompt(server, mode):
    tools, messages = [create_tool("lamp"), *TOOLS], [user_message("Read. USETOOL")]
    unrestricted = server.send_chat_request(messages, tools=tools)
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[:1]}}
    restricted = server.send_chat_request(messages, tools=tools, tool_choice=choice, max_tokens=90)
    assert unrestricted.tool_calls[0]["function"]["name"] == "read_file"
    assert {call["function"]["name"] for call in restricted.tool_calls} <= {"lamp"}
    assert restricted.cached_tokens >= unrestricted.prompt_tokens - 2


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[A-Za-z0-9_'+.-]+@([A-Za-z0-9-]+\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (
            {
                "type": "object",
                "propertyNames": {"type": "string"},
                "additionalProperties": {"type": "integer"},
            },
            {"a": 1},
        ),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "ana@example.com"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5),
        ({"anyOf": [{"not": {}}, {"type": "number", "maximum": 1.7976931348623157e308}]}, 2),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]]),
        (
            Record.model_json_schema(),
            {
                "tags": ["a"],
                "path": "/tmp",
                "counts": {"x": True},
                "day": "2031-02-03",
                "id": str(uuid.UUID(int=1)),
            },
        ),
    ],
)
def test_ordinary_zod_and_pydantic_schemas_are_accepted(server, schema, value):
    server.script_output(json.dumps(value))
    completion = server.send_chat_request(
        GREETING, response_format=create_format(schema), **UNTHINKING
    )
    assert json.loads(completion.content) == value


def create_reference_chain(length):
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (create_reference_chain(1000), "512 levels"),
        ({"$ref": "#"}, "refers to itself"),
        ({"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"allOf": [{"$ref": "#"}]}}}, "itself"),
        ({"required": [f"p{i}" for i in range(5000)]}, "1,000 properties"),
        ({"enum": [0] * 21_000}, "20,000 values"),
    ],
)
def test_schema_past_a_limit_returns_400(server, schema, cause):
    for options in (
        {"response_format": create_format(schema)},
        {"tools": [create_tool("f", schema)], "tool_choice": "required"},
    ):
        response = server.post_chat(GREETING, **options)
        assert response.status_code == 400 and cause in response.text


def test_schema_at_the_reference_limit_is_enforced(server):
    server.script_output('{"a": {"a": 1}}')
    response_format = create_format(create_reference_chain(250))
    assert (
        server.send_chat_request(GREETING, response_format=response_format, **UNTHINKING).content
        == '{"a": {"a": 1}}'
    )


@pytest.mark.parametrize(
    "options",
    [
        {"response_format": RESPONSE_FORMAT},
        {"tools": [create_tool("f", SCHEMA)], "tool_choice": create_tool("f")},
    ],
)
def test_thinking_budget_may_end_inside_a_character(server, options):
    opening = [] if server.model.template.uses_xml_calls else ["<think>"]
    server.script_output(*opening, *server.encode_bytewise("🐢🐢🐢"))
    for budget in range(5, 9):
        completion = server.send_chat_request(GREETING, thinking_budget=budget, **options)
        assert completion.reasoning.startswith("🐢")
        jsonschema.validate(
            get_arguments(completion)[0] if "tools" in options else json.loads(completion.content),
            SCHEMA,
        )


def test_grammar_starts_where_the_parser_ends_the_think_block(serve):
    server = serve()
    server.script_output(
        "Quote `</think>` first.", *server.encode_bytewise("\n</think>"), "Not JSON."
    )
    completion = server.send_chat_request(GREETING, response_format=RESPONSE_FORMAT)
    assert completion.reasoning == "Quote `</think>` first."
    jsonschema.validate(json.loads(completion.content), SCHEMA)


def test_schema_is_shown_once_and_the_cached_prefix_survives(serve):
    server = serve()
    schema = SCHEMA | {"description": "Name the ripest fruit."}
    options = {"tools": TOOLS, "response_format": create_format(schema)}
    messages = [system_message(generate_text(300)), user_message("Read. USETOOL")]
    call = server.send_chat_request(messages, tools=TOOLS)
    messages += [to_history_message(call, "drop"), tool_message(call)]
    assert "ripest" in server.render_prompt(messages, **options).rpartition("</tool_response>")[2]
    previous = call
    server.script_output('Hmm.\n</think>\n\n{"fruit": "fig", "ripe": true}')
    for _ in range(2):
        completion = server.send_chat_request(messages, **options)
        assert completion.cached_tokens == previous.prompt_tokens + previous.output_tokens
        messages += [to_history_message(previous := completion, "drop"), user_message("Again")]
        assert server.render_prompt(messages, **options).count("ripest") == 1
    server.wait_until_idle()
    assert "ripest" not in server.render_prompt(messages[:-2], tools=TOOLS)
    unformatted = server.send_chat_request(messages[:-2], tools=TOOLS)
    assert unformatted.prompt_tokens - unformatted.cached_tokens < 15
