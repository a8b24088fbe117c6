"""A call with a framing error arrives as the model meant it, or not as a call at all."""

import json
import random

import pytest

from omlx_lite.chat.deltas import ArgumentsDelta, TextDelta, ToolCallEnd
from omlx_lite.chat.output_parser import OutputParser
from omlx_lite.chat.tool_call_parser import ToolCallOptions
from tests.samples import format_xml_call
from tests.test_parser import parse_chunks, parse_output

PROPERTIES = {
    "zone": {"type": "string"},
    "coats": {"type": "integer"},
    "colors": {"type": "array", "items": {"type": "string"}},
    "note": {"type": "string"},
}
TOOLS = {"paint": {"type": "object", "properties": PROPERTIES}}
CALL = format_xml_call("paint", zone="hall", coats=2)
JSON_CALL = (
    '<tool_call>\n{"name": "paint", "arguments": {"zone": "hall", "coats": 2}}\n</tool_call>'
)
STRINGS = [
    "hall",
    "90210",
    "  two\nlines ",
    "a < b > c",
    "</function> ends it",
    "x </tool_call> y",
    "",
    "é🐢",
]
STRINGS += ["word " * 60, "<xsl>\n</function>\n</xsl>"]
# Each replaces one occurrence of the framing.
FRAMING_ERRORS = [
    ("\n</parameter>", "</parameter>"),
    ("</parameter>\n", ""),
    ("</parameter>\n", "</parameter\n"),
    ("</parameter>\n", "</parameter>\n</parameter>\n"),
    ("<tool_call>\n", ""),
    ("<function=paint>", "<function=paint"),
    ("<function=paint>", '<function="paint">'),
    ("<function=paint>", "function=paint>"),
    *((f"<parameter={name}>", f"<parameter={name}") for name in PROPERTIES),
    ("<parameter=coats>\n", "<parameter=coats>"),
    ("<parameter=zone>", '<parameter name="zone">'),
    ("</function>\n</tool_call>", "</tool_call>"),
    ("</function>\n</tool_call>", "</function>"),
    ("</function>\n</tool_call>", "</function\n</tool_call>"),
    ("</function>\n</tool_call>", "</function>\n</function>\n</tool_call>"),
]


def test_any_one_framing_error_is_recovered_for_any_chunking():
    rng = random.Random(0)
    for _ in range(3000):
        values = {
            "zone": rng.choice(STRINGS),
            "coats": rng.randrange(99),
            "note": rng.choice(STRINGS),
        }
        values["colors"] = rng.sample(["red", "it's", "null"], rng.randrange(3))
        arguments = dict(rng.sample(list(values.items()), rng.randint(1, 4)))
        text = format_xml_call("paint", **arguments)  # writes the list as Python does
        old, new = rng.choice(FRAMING_ERRORS)
        if offsets := [i for i in range(len(text)) if text.startswith(old, i)]:
            offset = rng.choice(offsets)
            text = text[:offset] + new + text[offset + len(old) :]
        prefix, has_second_call = rng.choice(["", "Painting.\n\n"]), rng.random() < 0.3
        text = prefix + text + f"\n{CALL}" * has_second_call
        boundaries = sorted(rng.choices(range(len(text)), k=rng.choice([0, 3, len(text)])))
        chunks = [text[a:b] for a, b in zip([0, *boundaries], [*boundaries, None], strict=True)]
        expected = [arguments] + [{"zone": "hall", "coats": 2}] * has_second_call
        assert parse_chunks(chunks, tools=TOOLS) == ("", prefix.strip(), expected), text


@pytest.mark.parametrize(
    "text",
    [
        JSON_CALL.removeprefix("<tool_call>\n"),
        JSON_CALL.replace("}}", "}"),
        JSON_CALL.replace("}}", "}}}"),
        JSON_CALL.replace("2}", "2,}"),
        JSON_CALL.replace('"', "'"),
        '<tool_call>{"name": "paint", "zone": "hall", "coats": 2}</tool_call>',
        CALL.replace("<parameter=zone>\nhall", "<parameter=zone hall"),
    ],
)
def test_other_unambiguous_errors_are_recovered(text):
    assert parse_output(text, tools=TOOLS) == ("", "", [{"zone": "hall", "coats": 2}])


def test_text_after_a_call_without_its_last_closing_tag_stays_text():
    text = CALL.replace("2\n</parameter>", "2") + "\nDone."
    assert parse_output(text, tools=TOOLS) == ("", "Done.", [{"zone": "hall", "coats": 2}])


@pytest.mark.parametrize(
    "text",
    [
        CALL.replace("coats>\n2", "zone>\nattic"),
        CALL.replace("</parameter>\n<parameter=coats", "</parameter>,\n<parameter=coats"),
        CALL.replace("zone>", "zone=hall>"),
        "<function=unknown>\n<parameter=zone>\nhall\n</parameter>\n</function>",
        "```\n<function=paint>\n<parameter=zone>\nhall\n</parameter>\n</function>\n```",
        "Use <function=paint> for that.",
        '{"name": "paint", "arguments": {"zone": "hall"}}',
        JSON_CALL.replace('"hall",', '"hall"},'),
    ],
)
def test_ambiguous_text_is_not_a_call(text):
    assert parse_output(text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    "call", [CALL[: CALL.index("\n</")], JSON_CALL.replace('"hall",', '"hall"},')]
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_long_malformed_call_is_sent_once_and_never_as_valid(call, is_streamed):
    text = call.replace("hall", "hall " * 100)
    parser = OutputParser("answer", ToolCallOptions(TOOLS, is_streamed=is_streamed))
    deltas = [
        delta for character in text for delta in parser.feed_text(character)
    ] + parser.finish_output()
    content, arguments = (
        "".join(d.text for d in deltas if type(d) is kind) for kind in (TextDelta, ArgumentsDelta)
    )
    assert (content, bool(arguments)) == (("", True) if is_streamed else (text, False))
    assert not any(isinstance(delta, ToolCallEnd) for delta in deltas)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


STRING, OBJECT = {"type": "string"}, {"properties": {"zip": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": OBJECT}},
        {"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"allOf": [OBJECT]}}},
        {"anyOf": [{"properties": {"other": {}}}, OBJECT]},
        {"if": {}, "then": OBJECT},
        {"dependentSchemas": {"a": OBJECT}},
        {"additionalProperties": STRING},
        {"patternProperties": {"^z": STRING}},
        {"properties": {"zip": {"$ref": "#/properties/a/anyOf/0"}, "a": {"anyOf": [STRING]}}},
        {"properties": {"zip": {"$ref": "#name"}}, "$defs": {"a": STRING | {"$anchor": "name"}}},
        {"properties": {"zip": {"pattern": "^[0-9]+$"}}},
        {"properties": {"zip": {"type": "STRING"}}, "$ref": "#"},
    ],
)
def test_string_type_is_found_anywhere_in_the_schema(schema):
    assert parse_output(format_xml_call(zip="90210"), tools={"lamp": schema})[2] == [
        {"zip": "90210"}
    ]
