"""Request data and model output shared by several test modules."""

from benchmarks.conversation import TOOL

GREETING = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"enum": ["pear", "fig"]}, "ripe": {"type": "boolean"}},
    "required": ["fruit", "ripe"],
    "additionalProperties": False,
}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
ANTHROPIC_TOOL = {
    "name": "read_file",
    "description": TOOL["description"],
    "input_schema": TOOL["parameters"],
}
RESPONSES_TOOL = {"type": "function", **TOOL}


def format_xml_call(name="lamp", close="\n</tool_call>", **arguments):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>{close}"
