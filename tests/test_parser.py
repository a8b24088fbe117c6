import json
import random

import pytest

from omlx_lite.chat.deltas import (
    ArgumentsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallEnd,
    ToolCallStart,
)
from omlx_lite.chat.output_parser import OutputParser
from omlx_lite.chat.tool_call_parser import ToolCallOptions
from tests.samples import format_xml_call

TOOLS = {"lamp": {"properties": {"zone": {"type": "string"}, "level": {"type": "integer"}}}}


def format_json_call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'lamp', 'arguments': arguments})}\n</tool_call>"


def parse_chunks(
    chunks, start="answer", tools=TOOLS, is_truncated=False, stop=(), parallel_calls=True
):
    parser = OutputParser(start, ToolCallOptions(tools, parallel_calls, is_streamed=True), stop)
    deltas = [delta for chunk in chunks for delta in parser.feed_text(chunk)]
    deltas += parser.finish_output(is_truncated)
    arguments_json = ""
    for delta in deltas:
        arguments_json = "" if isinstance(delta, ToolCallStart) else arguments_json
        arguments_json += delta.text if isinstance(delta, ArgumentsDelta) else ""
        if isinstance(delta, ToolCallEnd):
            assert arguments_json == delta.arguments_json
            assert json.loads(arguments_json) == delta.call.arguments
    reasoning = "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta))
    content = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    arguments = [delta.call.arguments for delta in deltas if isinstance(delta, ToolCallEnd)]
    return reasoning, content, arguments


def parse_output(text, **options):
    """Parse `text`, and assert the same result per character and when split in two chunks."""
    expected = parse_chunks([text], **options)
    assert parse_chunks(text, **options) == expected
    for offset in range(0, len(text), 1 + len(text) // 200):
        assert parse_chunks([text[:offset], text[offset:]], **options) == expected
    return expected


XML_CALL = format_xml_call(zone="hall")
QUOTED_TAGS = "Open with <think> and close with </think> later."


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("hmm</think>Yes", {}, ("hmm", "Yes", [])),
        ("hmm</think>Yes", {"stop": ["</x"]}, ("hmm", "Yes", [])),
        ("\na\n\nb\n</think>\n\n    code", {}, ("a\n\nb", "    code", [])),
        ("hmm</think>a <", {}, ("hmm", "a <", [])),
        (f"hmm\n</think>\n\n{QUOTED_TAGS}", {}, ("hmm", QUOTED_TAGS, [])),
        ("It is `</think>`.\n</think>\n\nA tag.", {}, ("It is `</think>`.", "A tag.", [])),
        (f"Need light.\n{XML_CALL}", {}, ("Need light.", "", [{"zone": "hall"}])),
        (f"Need light.\n{XML_CALL}\n{XML_CALL}", {}, ("Need light.", "", [{"zone": "hall"}] * 2)),
        (f"Maybe {XML_CALL}\n</think>No need.", {}, (f"Maybe {XML_CALL}", "No need.", [])),
        (f"Maybe {XML_CALL} or not.</think>No.", {}, (f"Maybe {XML_CALL} or not.", "No.", [])),
        (f"Maybe {XML_CALL}", {"is_truncated": True}, (f"Maybe {XML_CALL}", "", [])),
        ("First list the primes", {"is_truncated": True}, ("First list the primes", "", [])),
        (
            "End with HALT.</think>Seven HALT extra",
            {"stop": ["HALT"]},
            ("End with HALT.", "Seven ", []),
        ),
        ("a</think>\n\nb\n\nc", {"stop": ["\n\n"]}, ("a", "b", [])),
        ("<think>\nhmm\n</think>\n\nYes", {"start": "undecided"}, ("hmm", "Yes", [])),
        (f" {QUOTED_TAGS}", {"start": "undecided"}, ("", f" {QUOTED_TAGS}", [])),
        ("<think>no</think>", {"start": "answer"}, ("", "<think>no</think>", [])),
    ],
)
def test_think_tags_separate_reasoning_from_content(text, options, expected):
    assert parse_output(text, **{"start": "thinking"} | options) == expected


OPTIONAL_OBJECT = {"anyOf": [{"type": "object"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "    indented()\n", "    indented()\n"),
        ({"type": "string"}, "\tcount += 2\n", "\tcount += 2\n"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, '"quoted" \\ é', '"quoted" \\ é'),
        ({"type": "string"}, "left </parameter> mid </tool_call> right", None),
        ({"type": "string"}, "a\n</parameter>\nb\n</function>\n</tool_call>\nc", None),
        ({"type": ["string", "null"]}, "2031-02-03", "2031-02-03"),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"type": "integer"}, str(2**53 + 1), 2**53 + 1),
        ({"type": "integer"}, "ten", "ten"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "boolean"}, "yes", "yes"),
        ({"enum": ["1", "2"]}, "1", "1"),
        (OPTIONAL_OBJECT, '{"x": [1, 2]}', {"x": [1, 2]}),
        ({"$ref": "#/$defs/name"}, "12", "12"),
        ({}, "[1]", [1]),
    ],
)
def test_argument_value_is_converted_to_its_schema_type(schema, text, value):
    tools = {"lamp": {"properties": {"a": schema}, "$defs": {"name": {"type": "string"}}}}
    (arguments,) = parse_output(format_xml_call(a=text), tools=tools)[2]
    expected = text if value is None else value
    assert arguments == {"a": expected}
    assert type(arguments["a"]) is type(expected)


MALFORMED_CALL = '<tool_call>\n{"name": "lamp", "arguments": {"zone": hall}}\n</tool_call>'
PARTIAL_CALL = "<tool_call>\n<function=lamp>\n<parameter=zone>\nha"


@pytest.mark.parametrize(
    ("text", "options", "content", "tool_calls"),
    [
        (f"Before.\n\n{XML_CALL}\nAfter.", {}, "Before.\n\nAfter.", [{"zone": "hall"}]),
        (
            f"{XML_CALL}\n{format_xml_call(level=3, zone='attic')}",
            {},
            "",
            [{"zone": "hall"}, {"level": 3, "zone": "attic"}],
        ),
        (
            f"{XML_CALL}\n{format_xml_call(zone='attic')}",
            {"parallel_calls": False},
            "",
            [{"zone": "hall"}],
        ),
        (f"{format_json_call(zone='a')}\n{format_json_call()}", {}, "", [{"zone": "a"}, {}]),
        (format_json_call(zone='} </tool_call> \\ "'), {}, "", [{"zone": '} </tool_call> \\ "'}]),
        ('<tool_call>{"arguments": {"a": {}}, "name": "lamp"}</tool_call>', {}, "", [{"a": {}}]),
        (
            "<tool_call><function=lamp><parameter=level>3</parameter></function>",
            {},
            "",
            [{"level": 3}],
        ),
        (format_xml_call(), {}, "", [{}]),
        (format_xml_call(zone="hall", close=""), {}, "", [{"zone": "hall"}]),
        (format_xml_call(zone="HALT"), {"stop": ["HALT"]}, "", [{"zone": "HALT"}]),
        (PARTIAL_CALL, {"is_truncated": True}, "", []),
        (format_xml_call(zone="hall").partition("</function>")[0], {"is_truncated": True}, "", []),
        (PARTIAL_CALL, {}, PARTIAL_CALL, []),
        (MALFORMED_CALL, {}, MALFORMED_CALL, []),
        ("Write <tool_call> to call.", {}, "Write <tool_call> to call.", []),
        (XML_CALL, {"tools": {}}, XML_CALL, []),
    ],
)
def test_tool_calls_are_separated_from_content(text, options, content, tool_calls):
    assert parse_output(text, **options) == ("", content, tool_calls)


@pytest.mark.parametrize("format_call", [format_xml_call, format_json_call])
def test_long_argument_is_streamed_before_the_call_ends(format_call):
    value = 'print("a\\b")\n' * 200
    text = format_call(zone=value)
    parser = OutputParser("answer", ToolCallOptions(TOOLS, is_streamed=True))
    deltas = [
        delta for character in text[: len(text) // 2] for delta in parser.feed_text(character)
    ]
    assert deltas[0].name == "lamp"
    assert sum(len(delta.text) for delta in deltas[1:]) > len(value) / 3
    assert parse_chunks(text)[2] == [{"zone": value}]


@pytest.mark.parametrize("prefix", ["", "</think>", f"</think>{PARTIAL_CALL}", PARTIAL_CALL])
@pytest.mark.parametrize("chunk", [" ", "\n", "<", "word "])
def test_scanner_buffer_is_bounded_for_long_output(prefix, chunk):
    parser = OutputParser("thinking", ToolCallOptions(TOOLS), ["STOP"])
    parser.feed_text(prefix)
    for _ in range(1000):
        parser.feed_text(chunk)
        assert len(parser._scanner.buffer) < 200


def test_random_output_parses_identically_for_any_chunking():
    fragments = [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=lamp>", "</function>"),
        *("<parameter=zone>", "<parameter=level>", "</parameter>"),
        '{"name": "lamp", "arguments": ',
        *'\n\n\n {}"\\<a7`',
        *("STOP", "🐢", XML_CALL, format_json_call(zone="x"), "\\ud800"),
    ]
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(fragments, k=rng.randrange(14)))
        start = rng.choice(["thinking", "undecided", "answer"])
        options = {"start": start, "is_truncated": rng.random() < 0.3, "stop": ["STOP"]}
        assert parse_chunks(text, **options) == parse_chunks([text], **options), text
