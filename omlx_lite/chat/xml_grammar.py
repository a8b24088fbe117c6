"""Lark rules for the parameters of a call in Qwen's XML syntax, from a normalized schema.

A string value stays raw text: forcing quotes and escapes makes models truncate long values. So
each rule starts after the `<` of its tag, and a raw value ends at `</parameter>`, newline, `<`.
"""

import json
import re
from itertools import islice, product
from typing import Any

from llguidance import LLMatcher

from omlx_lite.chat.json_schema import (
    JSON_TYPES,
    get_declared_types,
    get_literals,
    get_value_types,
    resolve_reference,
)
from omlx_lite.chat.schema_normalizer import format_json_rule
from omlx_lite.errors import RequestError
from omlx_lite.json_codec import format_json
from omlx_lite.types import Json

MAX_EXPANSION_STEPS = 2000
MAX_GRAMMAR_CHARS = 2**22
MAX_TRACKED_PARAMETERS = 64  # the bits in a rule's parameter
_SHARED_RULES = [
    r"raw_value[lazy]: /(?s:.*)<\/parameter>\n</",
    r"VALUE_END: /\n?<\/parameter>\n</",
    r"UNCLOSED_LAST_VALUE: /(?s:.*)\n<\/function>\n/",
]
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-][0-9]{2}:[0-9]{2})"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[^@\s]+@[^@\s]+\.[^@\s]+",
}


class XmlRuleBuilder:
    def __init__(self, call_end: str) -> None:
        """`call_end` is the Lark expression for `</tool_call>`."""
        self.rules = list(_SHARED_RULES)
        self._call_end, self._num_chars = call_end, 0

    def add_parameters(self, schema: Json) -> str:
        """Return an expression for the parameters and the closing tags of one tool."""
        return " | ".join(
            self._add_object(schema, branch) for branch in expand_branches(schema, schema)
        )

    def _add_object(self, root: Json, branch: list[Json]) -> str:
        required_names = dict.fromkeys(name for part in branch for name in part.get("required", ()))
        names = [
            *(required_names | {n: None for part in branch for n in part.get("properties", ())})
        ]
        rule, num_required = f"parameters_{len(self.rules)}", len(required_names)
        # Bit i of the rule's parameter is set once parameter i is written, so any order is valid.
        num_required = min(num_required, MAX_TRACKED_PARAMETERS)
        # llguidance rejects a parametric rule without any condition.
        if_complete = f"%if is_ones([0:{num_required}])" if num_required else "%if ge([0:1], 0)"
        raw_rule = f"raw_{rule}::_: raw_value {rule}::_"
        if self._call_end.startswith("<["):  # only a control token can end a greedy lexeme
            raw_rule += f" | UNCLOSED_LAST_VALUE {self._call_end} {if_complete}"
        self._append_rule(raw_rule)
        alternatives = [f'"/function>\\n" {self._call_end} {if_complete}']

        def add_parameter(tag: str, schemas: list[Any], bit: int) -> None:
            is_tracked = bit < MAX_TRACKED_PARAMETERS
            state, condition = (
                (f"set_bit({bit})", f"%if bit_clear({bit})") if is_tracked else ("_", "")
            )
            value = self._add_value(root, {"allOf": schemas})
            if value is None:
                alternatives.append(f"{tag} raw_{rule}::{state} {condition}")
            elif value:
                alternatives.append(f"{tag} ({value}) {rule}::{state} {condition}")

        for bit, name in enumerate(names):
            schemas = [
                part["properties"][name] for part in branch if name in part.get("properties", ())
            ]
            add_parameter(json.dumps(f"parameter={name}>\n"), schemas, bit)
        if extra_schemas := get_extra_property_schemas(branch):
            declared_tags = " | ".join(json.dumps(f"parameter={name}>\n") for name in names)
            terminal = r"/parameter=[^<>=\n]{1,256}>\n/"
            tag = self._add_terminal(f"{terminal} & ~({declared_tags})" if names else terminal)
            add_parameter(tag, [{"anyOf": extra_schemas}], MAX_TRACKED_PARAMETERS)
        self._append_rule(f"{rule}::_: " + "\n  | ".join(alternatives))
        return f"{rule}::0x0"

    def _add_value(self, root: Json, schema: Json) -> str | None:
        """Return an expression for a value and its closing tag: None if raw, "" if impossible."""
        alternatives, json_types = [], set[str]()
        for branch in expand_branches(root, schema):
            types = JSON_TYPES.intersection(*filter(None, map(_get_allowed_types, branch)))
            literal_lists = [
                values for part in branch if (values := get_literals(part)) is not None
            ]
            if literal_lists:
                literals = [
                    v for v in literal_lists[0] if all(v in values for values in literal_lists)
                ]
                texts = [_format_raw(value) for value in literals if get_value_types(value) & types]
                alternatives += [f"{json.dumps(text)} VALUE_END" for text in texts if text]
                alternatives += ["VALUE_END"] if "" in texts else []
                continue
            if "string" in types:
                if not (patterns := _list_string_patterns(branch)):
                    return None
                body = " & ".join([*patterns, r"~/(?s:.*)<\/parameter(?s:.*)/"])
                alternatives.append(self._add_terminal(rf'({body}) "\n</parameter>\n<"'))
            json_types |= types - {"string"}
        if json_types:
            rule = f"value_{len(self.rules)}"
            restricted: Json = {"allOf": [schema, {"type": sorted(json_types)}]}
            restricted["$defs"] = _collect_definitions(root, schema)
            self._append_rule(f"{rule}: {format_json_rule(restricted)}")
            alternatives.append(f"{rule} VALUE_END")
        if "boolean" in json_types:
            alternatives.append('("True" | "False") VALUE_END')  # Qwen3.5's template teaches these
        return " | ".join(alternatives)

    def _add_terminal(self, expression: str) -> str:
        name = f"TERMINAL_{len(self.rules)}"
        self._append_rule(f"{name}: {expression}")
        return name

    def _append_rule(self, rule: str) -> None:
        self.rules.append(rule)
        self._num_chars += len(rule)
        if self._num_chars > MAX_GRAMMAR_CHARS:
            message = f"The grammar for tools exceeds {MAX_GRAMMAR_CHARS:,} characters."
            raise RequestError(message, param="tools")


def expand_branches(root: Json, schema: Any) -> list[list[Json]]:
    """Return `schema` in disjunctive normal form: alternatives, each a list of schemas."""
    pending: list[tuple[list[Json], list[Any]]] = [([], [schema])]
    branches: list[list[Json]] = []
    for _ in range(MAX_EXPANSION_STEPS):
        if not pending:
            return branches
        parts, unexpanded = pending.pop()
        if not unexpanded:
            branches.append(parts)
        elif (part := unexpanded[0]) is not False:
            rest = [*unexpanded[1:], *part.get("allOf", ())]
            rest += [resolve_reference(root, part["$ref"])] if "$ref" in part else []
            choices = product(*(part[key] for key in ("anyOf", "oneOf") if key in part))
            pending += [([*parts, part], [*rest, *c]) for c in islice(choices, MAX_EXPANSION_STEPS)]
    raise RequestError(
        f"A schema in tools combines more than {MAX_EXPANSION_STEPS:,} subschemas for a value.",
        param="tools",
    )


def get_extra_property_schemas(branch: list[Json]) -> list[Any]:
    """Return the schemas of undeclared properties. A tool accepts those only if it says so."""
    schemas = [part.get("additionalProperties", False) for part in branch]
    schemas += [item for part in branch for item in part.get("patternProperties", {}).values()]
    return [schema for schema in schemas if schema is not False]


def _collect_definitions(root: Json, schema: Json) -> Json:
    """Return the definitions that `schema` uses, directly or indirectly."""
    definitions, pending = {}, [json.dumps(schema)]
    while pending:
        for name in re.findall(r'"\$ref": "#/\$defs/(\d+)"', pending.pop()):
            if name not in definitions and name in root["$defs"]:
                definitions[name] = root["$defs"][name]
                pending.append(json.dumps(definitions[name]))
    return definitions


def _get_allowed_types(schema: Json) -> set[str]:
    types = get_declared_types(schema)
    return types | {"integer"} if "number" in types else types


def _format_raw(value: Any) -> str:
    return value if isinstance(value, str) else format_json(value)


def _list_string_patterns(branch: list[Json]) -> list[str]:
    patterns = []
    for part in branch:
        if part.keys() & {"minLength", "maxLength"}:
            patterns.append(f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})")
        if part.get("format") in _FORMAT_PATTERNS:
            patterns.append(_FORMAT_PATTERNS[part["format"]])
        if pattern := part.get("pattern"):
            prefix = "" if pattern.startswith("^") else "(?s:.*)"
            suffix = "" if pattern.endswith("$") else "(?s:.*)"
            patterns.append(f"{prefix}({pattern.removeprefix('^').removesuffix('$')}){suffix}")
    literals = ["/" + re.sub(r"(?s)[/\n]|\\.", _escape_for_lark, text) + "/" for text in patterns]
    return [literal for literal in literals if not LLMatcher.validate_grammar(f"start: {literal}")]


def _escape_for_lark(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])
